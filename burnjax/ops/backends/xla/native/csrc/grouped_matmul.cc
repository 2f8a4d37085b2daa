// Grouped matrix products: each group of consecutive rows has a matrix of its own.
#include "few_rows.h"

namespace burnjax {
namespace {

constexpr Index kMaxRows = 768;  // In one block of the result.

// Each group's rows, and last those of no group. No sizes can make them leave the array.
std::vector<Range> groups_of(const Array<std::int32_t>& sizes, Index rows) {
  std::vector<Range> groups;
  Index begin = 0;
  for (Index group = 0; group <= sizes.size; ++group) {
    const Index size = group < sizes.size ? std::max<Index>(sizes[group], 0) : rows;
    groups.push_back({begin, std::min(begin + size, rows)});
    begin = groups.back().end;
  }
  return groups;
}

struct Block {
  Index group;
  Range rows, columns;
};

// Cuts a group's result into blocks, of which the threads should have `wanted` or more to share.
void add_blocks(std::vector<Block>& blocks, Index group, Range rows, Index width, Index max_rows,
                Index max_columns, Index wanted) {
  const Index row_blocks = ceil_div(rows.size(), max_rows), panels = ceil_div(width, kPanel);
  for (Index i = 0; i < row_blocks; ++i) {
    const Range own = part_of(rows.size(), row_blocks, i);
    const Index column_blocks =
        std::min(panels, std::max(ceil_div(width, max_columns), wanted / row_blocks));
    for (Index j = 0; j < column_blocks; ++j) {
      blocks.push_back({group,
                        {rows.begin + own.begin, rows.begin + own.end},
                        part_of(panels, column_blocks, j).times(kPanel, width)});
    }
  }
}

// Calls `work` for blocks that cover the groups' rows of `y`, and zeroes the other rows.
// `limits(rows)` gives the most rows and columns in a block of such a group.
template <class Limits, class Work>
void for_blocks(const Threads& threads, const Array<std::int32_t>& sizes, const FloatArray& y,
                Limits limits, Work work) {
  const Index rows = y.dim(0), width = y.dim(1);
  const std::vector<Range> groups = groups_of(sizes, rows);
  std::vector<Block> blocks;
  for (Index group = 0; group < sizes.size; ++group) {
    const Index size = groups[group].size();
    const auto [max_rows, max_columns] = limits(size);
    add_blocks(blocks, group, groups[group], width, max_rows, max_columns,
               2 * threads.count * size / rows);
  }
  clear(y.at(groups.back().begin * width), groups.back().size() * width);
  threads.for_each(blocks.size(), [&](Index item) { work(blocks[item]); });
}

// x @ weight[group], or its transpose
struct GroupedMatmul : Call {
  bool is_transposed = option("is_transposed", 0, 1);
  FloatArray x = input("x");
  Weight weight{*this, 3};
  Index depth = is_transposed ? weight.width : weight.height;
  Index width = is_transposed ? weight.height : weight.width;
  Array<std::int32_t> sizes = input("sizes").shaped({weight.array.dim(0)});
  FloatArray y = result("y").shaped({x.shaped({kAny, depth}).dim(0), width});

  bool streams(Index rows) const { return is_transposed && rows <= kFewRows; }

  void run() const {
    auto limits = [&](Index rows) {
      return std::pair{kMaxRows, streams(rows) ? width : kOwnColumns};
    };
    for_blocks(threads, sizes, y, limits, [&](const Block& block) {
      const Weight matrix = weight.from_row(block.group * weight.height);
      const Index rows = block.rows.size(), columns = block.columns.size();
      const FloatPointer outputs = y.at(block.rows.begin * width);
      if (streams(rows)) {
        const FewRows product(x.at(block.rows.begin * depth), rows, matrix);
        return product.multiply(block.columns, outputs, width);
      }
      Operand left({x, x.dim(0)}, true), right(matrix, is_transposed);
      Operand::pair_if_possible(left, right);
      write_rows(rows, columns, outputs + block.columns.begin, width, nullptr, [&](Product to) {
        multiply_block(rows, columns, left.from_line(block.rows.begin),
                       right.from_line(block.columns.begin), to);
      });
    });
  }
};

// left.T @ right, over each group's rows
struct GroupedMatmulTn : Call {
  FloatArray left = input("left").of_rank(2), right = input("right").shaped({left.dim(0), kAny});
  Index rows = left.dim(0), height = left.dim(1), width = right.dim(1);
  Array<std::int32_t> sizes = input("sizes").of_rank(1);
  FloatArray y = result("y").shaped({sizes.size, height, width});

  void run() const {
    const std::vector<Range> groups = groups_of(sizes, rows);
    std::vector<Block> blocks;
    for (Index group = 0; group < sizes.size; ++group) {
      add_blocks(blocks, group, {0, height}, width, kMaxRows, kOwnColumns,
                 2 * threads.count * groups[group].size() / rows);
    }
    threads.for_each(blocks.size(), [&](Index item) {
      const Block& block = blocks[item];
      const Range own = groups[block.group];
      const Index count = block.rows.size(), columns = block.columns.size();
      const FloatPointer corner =
          y.at((block.group * height + block.rows.begin) * width + block.columns.begin);
      if (own.size() == 0) {
        for (Index i = 0; i < count; ++i) clear(corner + i * width, columns);
        return;
      }
      Operand a = Operand({left, rows}, false).from_line(block.rows.begin).at_depths(own);
      Operand b = Operand({right, rows}, false).from_line(block.columns.begin).at_depths(own);
      Operand::pair_if_possible(a, b);
      write_rows(count, columns, corner, width, nullptr,
                 [&](Product to) { multiply_block(count, columns, a, b, to); });
    });
  }
};

const Register<GroupedMatmul> kGroupedMatmul("grouped_matmul");
const Register<GroupedMatmulTn> kGroupedMatmulTn("grouped_matmul_tn");

}  // namespace
}  // namespace burnjax
