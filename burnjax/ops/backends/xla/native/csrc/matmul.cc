// The product of two matrices, on all threads.
#include "product.h"
#include "runtime.h"

namespace burnjax {
namespace {

constexpr Index kCopyStride = padded_stride(kDepthBlock);

Matrix operand(const Array& array, bool is_transposed) {
  const Matrix matrix{array.floats(), array.dim(1)};
  return is_transposed ? matrix.transposed() : matrix;
}

// Read across its rows, a transposed block would crowd the L1 cache.
Matrix row_major(Matrix block, Index rows, Index depth, float* copy) {
  if (block.depth_stride == 1) return block;
  transpose(block.data, block.depth_stride, depth, rows, copy, kCopyStride);
  return {copy, kCopyStride};
}

// A second product of little depth, which is added while a block of the result is in the cache.
class LowRank {
 public:
  LowRank(const Array& left, const Array& right)
      : rank_(left.size() ? left.dim(1) : 0),
        left_{left.floats(), rank_},
        memory_(packed_size(rank_, right.dim(-1))),
        right_(pack({right.floats(), right.dim(-1)}, rank_, right.dim(-1), memory_)) {}

  void add(Range rows, Range columns, Product block) const {
    if (!rank_) return;
    multiply({rows.size(), columns.size(), rank_}, left_.from_row(rows.begin),
             right_.from_column(columns.begin), block, true);
  }

 private:
  const Index rank_;
  const Matrix left_;
  const Buffer memory_;
  const Panels right_;
};

class Matmul {
 public:
  explicit Matmul(const Call& call)
      : threads_(call.threads),
        left_(operand(call.inputs[0], call.options[0])),
        right_(operand(call.inputs[1], call.options[1])),
        low_rank_(call.inputs[2], call.inputs[3]),
        rows_(call.results[0].dim(0)),
        columns_(call.results[0].dim(1)),
        depth_(call.inputs[0].dim(!call.options[0])),
        result_(call.results[0].floats()) {}

  void run() const {
    // A small result is summed in parts. Rows and columns share no sum, so the threads may decide.
    constexpr Index kMinPartDepth = 256;
    const Index parts =
        std::clamp<Index>(std::min(depth_ / kMinPartDepth, (1 << 19) / (rows_ * columns_)), 1, 8);
    constexpr Index kMinRows = 256, kMaxPacked = 1 << 22;  // To repay a trip to the L3 cache.
    if (rows_ >= (parts > 1 ? 4 : 1) * kMinRows && packed_size(depth_, columns_) <= kMaxPacked) {
      pack_once();
    } else {
      pack_by_block(parts);
    }
  }

 private:
  Range own_rows(Index blocks, Index block) const {
    return part_of(ceil_div(rows_, kTileRows), blocks, block).times(kTileRows, rows_);
  }
  Range own_columns(Index blocks, Index block) const {
    return part_of(ceil_div(columns_, kPanel), blocks, block).times(kPanel, columns_);
  }

  // All threads read one packed right operand. So blocks are small, and none waits long at the end.
  void pack_once() const {
    constexpr Index kRowBlock = 48, kColumnBlock = 768;
    const Index depth_blocks = ceil_div(depth_, kDepthBlock), width = round_up(columns_, kPanel);
    const Buffer packed(depth_ * width);
    auto place = [&](Range depths, Range columns) {
      return packed + depths.begin * width + columns.begin * depths.size();
    };

    const Index pieces = ceil_div(columns_, kColumnBlock / 2);
    threads_.for_each(depth_blocks * pieces, [&](Index item) {
      const Range depths = part_of(depth_, depth_blocks, item / pieces);
      const Range columns = own_columns(pieces, item % pieces);
      pack(right_.from_row(depths.begin).from_depth(columns.begin), depths.size(), columns.size(),
           place(depths, columns));
    });

    const Index row_blocks = ceil_div(rows_, kRowBlock);
    const Index column_blocks = std::min(
        width / kPanel,
        std::max(ceil_div(columns_, kColumnBlock), ceil_div(4 * threads_.count, row_blocks)));
    threads_.for_each(row_blocks * column_blocks, [&](Index item) {
      const Range rows = own_rows(row_blocks, item % row_blocks);
      const Range columns = own_columns(column_blocks, item / row_blocks);
      const Product result{result_ + rows.begin * columns_ + columns.begin, columns_};
      const Matrix left = left_.from_row(rows.begin);
      const Scratch copy(kRowBlock * kCopyStride);
      for (Index block = 0; block < depth_blocks; ++block) {
        const Range depths = part_of(depth_, depth_blocks, block);
        if (depths.end < depth_) {
          prefetch_in_products(left.from_depth(depths.end), rows.size(), depths.size());
        }
        multiply({rows.size(), columns.size(), depths.size()},
                 row_major(left.from_depth(depths.begin), rows.size(), depths.size(), copy),
                 {place(depths, columns), kPanel, depths.size() * kPanel}, result, block > 0);
      }
      low_rank_.add(rows, columns, result);
    });
  }

  // A packed block of the right operand stays in a thread's L2 cache, beside a block of the left.
  static constexpr Index kOwnColumns = 256, kOwnRows = 96;

  void pack_by_block(Index parts) const {
    const Index wanted = ceil_div(4 * threads_.count, parts), size = rows_ * columns_;
    Index column_blocks = ceil_div(columns_, kOwnColumns);
    Index row_blocks = std::clamp<Index>(rows_ / kOwnRows, 1, ceil_div(wanted, column_blocks));
    column_blocks =
        std::min(ceil_div(columns_, kPanel), std::max(column_blocks, wanted / row_blocks));
    // So that no thread waits for another's last block.
    while (parts * row_blocks * column_blocks % threads_.count && row_blocks < rows_ / kOwnRows) {
      ++row_blocks;
    }

    const Buffer sums((parts - 1) * size);
    threads_.for_each(parts * row_blocks * column_blocks, [&](Index item) {
      const Index part = item / row_blocks / column_blocks;
      const Range rows = own_rows(row_blocks, item / column_blocks % row_blocks);
      const Range columns = own_columns(column_blocks, item % column_blocks);
      float* whole = part ? sums + (part - 1) * size : result_;
      const Product result{whole + rows.begin * columns_ + columns.begin, columns_};
      multiply_block(rows, columns, part_of(depth_, parts, part), result);
      if (part == 0) low_rank_.add(rows, columns, result);
    });
    if (parts == 1) return;
    threads_.for_ranges(rows_, parts * columns_, [&](Range own) {
      const Index at = own.begin * columns_;
      for (Index part = 1; part < parts; ++part) {
        add_to(result_ + at, sums + (part - 1) * size + at, own.size() * columns_);
      }
    });
  }

  void multiply_block(Range rows, Range columns, Range depths, Product result) const {
    const Scratch packed(packed_size(kDepthBlock, kOwnColumns)), copy(kOwnRows * kCopyStride);
    // A transposed left operand is in the cache twice, so its blocks are half as deep.
    const Index depth_blocks =
        ceil_div(depths.size(), kDepthBlock / (left_.depth_stride == 1 ? 1 : 2));
    const Index row_blocks = ceil_div(rows.size(), kOwnRows);
    const Matrix left = left_.from_row(rows.begin).from_depth(depths.begin);
    const Matrix right = right_.from_row(depths.begin).from_depth(columns.begin);
    Panels panels{};
    auto blocks_of = [&](Index step) {
      return std::pair{block_of(rows.size(), kOwnRows, step % row_blocks),
                       part_of(depths.size(), depth_blocks, step / row_blocks)};
    };
    for (Index step = 0; step < depth_blocks * row_blocks; ++step) {
      const auto [some_rows, some_depths] = blocks_of(step);
      if (some_rows.begin == 0) {
        panels =
            pack(right.from_row(some_depths.begin), some_depths.size(), columns.size(), packed);
      }
      const Matrix block = row_major(left.from_row(some_rows.begin).from_depth(some_depths.begin),
                                     some_rows.size(), some_depths.size(), copy);
      if (step + 1 < depth_blocks * row_blocks) {
        const auto [next_rows, next_depths] = blocks_of(step + 1);
        prefetch_in_products(left.from_row(next_rows.begin).from_depth(next_depths.begin),
                             next_rows.size(), next_depths.size());
        if (next_rows.begin == 0) {
          prefetch_in_products(right.from_row(next_depths.begin), next_depths.size(),
                               columns.size());
        }
      }
      multiply({some_rows.size(), columns.size(), some_depths.size()}, block, panels,
               {result.row(some_rows.begin), result.row_stride}, some_depths.begin > 0);
    }
  }

  const Threads& threads_;
  const Matrix left_, right_;
  const LowRank low_rank_;
  const Index rows_, columns_, depth_;
  float* const result_;
};

}  // namespace

// left, right, thin_left, thin_right -> left @ right + thin_left @ thin_right
//
// The thin pair may be absent. The options say of `left` and `right` whether it is transposed.
void matmul(const Call& call) { Matmul(call).run(); }

}  // namespace burnjax
