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
void for_blocks(const Threads& threads, const Array<std::int32_t>& sizes, const Array<float>& y,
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
  std::fill(y + groups.back().begin * width, y + rows * width, 0.0f);
  threads.for_each(blocks.size(), [&](Index item) { work(blocks[item]); });
}

// x @ weight[group], or its transpose
struct GroupedMatmul : Call {
  bool is_transposed = option("is_transposed", 0, 1);
  Array<float> x = input("x");
  Weight weight{*this, 3};
  Index depth = is_transposed ? weight.width : weight.height;
  Index width = is_transposed ? weight.height : weight.width;
  Array<std::int32_t> sizes = input("sizes").shaped({weight.array.dim(0)});
  Array<float> y = result("y").shaped({x.shaped({kAny, depth}).dim(0), width});

  bool streams(Index rows) const { return is_transposed && rows <= kFewRows; }

  void run() const {
    auto limits = [&](Index rows) {
      return std::pair{kMaxRows, streams(rows) ? width : kOwnColumns};
    };
    for_blocks(threads, sizes, y, limits, [&](const Block& block) {
      const Weight matrix = weight.from_row(block.group * weight.height);
      const Index rows = block.rows.size();
      const float* inputs = x + block.rows.begin * depth;
      float* outputs = y + block.rows.begin * width;
      if (streams(rows)) {
        return FewRows(inputs, rows, matrix).multiply(block.columns, {outputs, width});
      }
      multiply_block({rows, block.columns.size(), depth}, {inputs, depth},
                     WeightPanels(matrix, is_transposed, 0, block.columns.begin),
                     {outputs + block.columns.begin, width});
    });
  }
};

// left.T @ right, over each group's rows
struct GroupedMatmulTn : Call {
  Array<float> left = input("left").of_rank(2), right = input("right").shaped({left.dim(0), kAny});
  Index rows = left.dim(0), height = left.dim(1), width = right.dim(1);
  Array<std::int32_t> sizes = input("sizes").of_rank(1);
  Array<float> y = result("y").shaped({sizes.size, height, width});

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
      const ProductSize size{block.rows.size(), block.columns.size(), own.size()};
      const Product to{y + (block.group * height + block.rows.begin) * width + block.columns.begin,
                       width};
      if (size.depth == 0) {
        for (Index i = 0; i < size.rows; ++i) std::fill_n(to.row(i), size.columns, 0.0f);
        return;
      }
      multiply_block(size,
                     Matrix{left + own.begin * height + block.rows.begin, height}.transposed(),
                     WeightPanels({right, rows}, false, own.begin, block.columns.begin), to);
    });
  }
};

const Register<GroupedMatmul> kGroupedMatmul("grouped_matmul");
const Register<GroupedMatmulTn> kGroupedMatmulTn("grouped_matmul_tn");

}  // namespace
}  // namespace burnjax
