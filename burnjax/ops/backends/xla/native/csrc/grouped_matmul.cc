// Grouped matrix products: each group of consecutive rows has a matrix of its own.
#include "gemv.h"
#include "kernel.h"
#include "product.h"

namespace burnjax {
namespace {

// Up to so many rows of a group would waste most lanes of a tile, or not repay packing its matrix.
constexpr Index kGemvRows = 6, kFewRows = 128;
constexpr Index kMaxRows = 768;      // In one block of the result.
constexpr Index kStreamedRows = 24;  // Of a matrix that is read where it lies.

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

// x @ weight.T as (weight @ x.T).T, so that only the few rows of `x` are packed, and the weight is
// read once, in order. `weight_rows(range)` gives those rows of `weights` as a left operand.
template <class Weights, class WeightRows>
void multiply_few_rows(const Block& block, const Array<float>& x, Weights weights,
                       WeightRows weight_rows, const Array<float>& y) {
  const Index rows = block.rows.size(), depth = x.dim(1), width = y.dim(1);
  const float* inputs = x + block.rows.begin * depth;
  float* outputs = y + block.rows.begin * width;
  if (rows <= kGemvRows) return gemv(inputs, rows, depth, weights, block.columns, outputs, width);
  const Index filled = round_up(rows, kLanes), stride = padded_stride(rows);
  const Scratch packed(depth * stride), sums(kOwnColumns * stride);
  for (Index k = 0; k < depth && rows < filled; ++k) {
    store(packed + k * stride + filled - kLanes, Vec{});
  }
  transpose_matrix(inputs, depth, rows, depth, packed, stride);
  for (Index first = block.columns.begin; first < block.columns.end; first += kOwnColumns) {
    const Index columns = std::min(kOwnColumns, block.columns.end - first);
    for (Index j = 0; j < columns; j += kStreamedRows) {
      const Index count = std::min(kStreamedRows, columns - j);
      multiply({count, filled, depth}, weight_rows(Range{first + j, first + j + count}),
               {packed, stride}, {sums + j * stride, stride});
    }
    transpose_matrix(sums, stride, columns, rows, outputs + first, width);
  }
}

// x @ weight[group], or its transpose
struct GroupedMatmul : Call {
  bool is_transposed = option("is_transposed", 0, 1);
  Array<float> x = input("x").of_rank(2);
  Index depth = x.dim(1);
  Array<float> weight = input("weight").of_rank(3).with_dim(1 + is_transposed, depth);
  Index width = weight.dim(2 - is_transposed);
  Array<std::int32_t> sizes = input("sizes").shaped({weight.dim(0)});
  Array<float> y = result("y").shaped({x.dim(0), width});

  bool streams(Index rows) const { return is_transposed && rows <= kFewRows; }

  void run() const {
    auto limits = [&](Index rows) {
      return std::pair{kMaxRows, streams(rows) ? width : kOwnColumns};
    };
    for_blocks(threads, sizes, y, limits, [&](const Block& block) {
      const float* matrix = weight + block.group * depth * width;
      if (streams(block.rows.size())) {
        auto weight_rows = [&](Range rows) {
          return Streamed{{matrix + rows.begin * depth, depth}, kStreamedRows * depth};
        };
        return multiply_few_rows(block, x, Floats{matrix, depth}, weight_rows, y);
      }
      const Matrix right = is_transposed ? Matrix{matrix, 1, depth} : Matrix{matrix, width};
      multiply_block({block.rows.size(), block.columns.size(), depth},
                     {x + block.rows.begin * depth, depth}, right.from_depth(block.columns.begin),
                     {y + block.rows.begin * width + block.columns.begin, width});
    });
  }
};

// x @ weight[group].T, where each row of the weight is blocks of bytes, with a scale for each.
template <int kBits, class Byte>
struct GroupedQuantizedMatmul : Call {
  Array<float> x = input("x");
  Array<Byte> weight = input("weight").of_rank(4);
  Index width = weight.dim(1), blocks = weight.dim(2), bytes = weight.dim(3);
  Index depth = blocks * bytes * 8 / kBits;
  Array<float> scales = input("scales").shaped({weight.dim(0), width, blocks});
  Array<std::int32_t> sizes = input("sizes").shaped({weight.dim(0)});
  Array<float> y = result("y").shaped({x.dim(0), width});
  const std::int8_t* data = static_cast<const std::int8_t*>(weight.data);

  void dequantize(Range range, float* to) const {
    const Index size = bytes;  // A store could change the member.
    for (Index block = range.begin; block < range.end; ++block, to += size * 8 / kBits) {
      const Vec scale = splat(scales[block]);
      auto write = [&](Index at, Ints levels) {
        store(to + at, __builtin_convertvector(levels, Vec) * scale);
      };
      for (Index at = 0; at < size; at += kLanes) {
        const Ints levels = load_bytes(data + block * size + at);
        write(at, kBits == 8 ? levels : Ints(Bits(levels) << 28) >> 28);
        if (kBits == 4) write(at + size, levels >> 4);
      }
    }
  }

  void run() const {
    x.shaped({kAny, depth});
    require(bytes % kLanes == 0, "the blocks of `weight` to be whole vectors");
    auto limits = [&](Index) { return std::pair{kFewRows, width}; };
    for_blocks(threads, sizes, y, limits, [&](const Block& block) {
      const Index first = block.group * width * blocks;
      const Scratch floats(kStreamedRows * depth);
      auto weight_rows = [&](Range rows) {
        dequantize({first + rows.begin * blocks, first + rows.end * blocks}, floats);
        return Matrix{floats, depth};
      };
      const Quantized<kBits> weights{data + first * bytes, scales + first, blocks, bytes};
      multiply_few_rows(block, x, weights, weight_rows, y);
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
                     {right + own.begin * width + block.columns.begin, width}, to);
    });
  }
};

const Register<GroupedMatmul> kGroupedMatmul("grouped_matmul");
const Register<GroupedQuantizedMatmul<8, std::int8_t>> kGrouped8("grouped_matmul_8bit");
const Register<GroupedQuantizedMatmul<4, std::uint8_t>> kGrouped4("grouped_matmul_4bit");
const Register<GroupedMatmulTn> kGroupedMatmulTn("grouped_matmul_tn");

}  // namespace
}  // namespace burnjax
