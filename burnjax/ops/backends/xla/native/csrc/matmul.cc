// The product of two matrices, on all threads.
#include "product.h"
#include "runtime.h"

namespace burnjax {
namespace {

// A packed block of the right operand stays in the L2 cache, beside a block of the left one.
constexpr Index kDepthBlock = 256, kColumnBlock = 256, kRowBlock = 96;

Matrix operand(const Array& array, bool is_transposed) {
  const Matrix matrix{array.floats(), array.dim(1)};
  return is_transposed ? matrix.transposed() : matrix;
}

void multiply_block(Matrix left, Matrix right, Range rows, Range columns, Range depths,
                    Product result) {
  constexpr Index kCopyStride = padded_stride(kDepthBlock);
  const Scratch packed(packed_size(kDepthBlock, kColumnBlock)), copied(kRowBlock * kCopyStride);
  // A transposed left operand is in the cache twice, so its blocks are half as deep.
  const Index depth_blocks =
      ceil_div(depths.size(), kDepthBlock / (left.depth_stride == 1 ? 1 : 2));
  const Index row_blocks = ceil_div(rows.size(), kRowBlock);
  left = left.from_row(rows.begin).from_depth(depths.begin);
  right = right.from_row(depths.begin).from_depth(columns.begin);
  Panels panels{};
  auto blocks_of = [&](Index step) {
    return std::pair{block_of(rows.size(), kRowBlock, step % row_blocks),
                     part_of(depths.size(), depth_blocks, step / row_blocks)};
  };
  for (Index step = 0; step < depth_blocks * row_blocks; ++step) {
    const auto [own_rows, own_depths] = blocks_of(step);
    if (own_rows.begin == 0) {
      panels = pack(right.from_row(own_depths.begin), own_depths.size(), columns.size(), packed);
    }
    Matrix block = left.from_row(own_rows.begin).from_depth(own_depths.begin);
    if (block.depth_stride != 1) {  // Read across its rows, it would crowd the L1 cache.
      transpose(block.data, block.depth_stride, own_depths.size(), own_rows.size(), copied,
                kCopyStride);
      block = {copied, kCopyStride};
    }
    if (step + 1 < depth_blocks * row_blocks) {
      const auto [next_rows, next_depths] = blocks_of(step + 1);
      prefetch_in_products(left.from_row(next_rows.begin).from_depth(next_depths.begin),
                           next_rows.size(), next_depths.size());
      if (next_rows.begin == 0) {
        prefetch_in_products(right.from_row(next_depths.begin), next_depths.size(), columns.size());
      }
    }
    multiply({own_rows.size(), columns.size(), own_depths.size()}, block, panels,
             {result.row(rows.begin + own_rows.begin) + columns.begin, result.row_stride},
             own_depths.begin > 0);
  }
}

}  // namespace

// left, right -> product. The options say of each operand whether it is transposed.
void matmul(const Call& call) {
  const Matrix left = operand(call.inputs[0], call.options[0]);
  const Matrix right = operand(call.inputs[1], call.options[1]);
  const Index rows = call.results[0].dim(0), columns = call.results[0].dim(1);
  const Index depth = call.inputs[0].dim(!call.options[0]), size = rows * columns;
  float* result = call.results[0].floats();

  // A small result is summed in parts. Rows and columns share no sum, so the threads may decide.
  const Index parts = std::clamp<Index>(std::min(depth / kDepthBlock, (1 << 19) / size), 1, 8);
  const Index wanted = ceil_div(4 * call.threads.count, parts);
  const Index panels = ceil_div(columns, kPanel), tiles = ceil_div(rows, kTileRows);
  Index column_blocks = ceil_div(columns, kColumnBlock);
  Index row_blocks = std::clamp<Index>(rows / kRowBlock, 1, ceil_div(wanted, column_blocks));
  column_blocks = std::min(panels, std::max(column_blocks, wanted / row_blocks));
  // So that no thread waits for another's last block.
  while (parts * row_blocks * column_blocks % call.threads.count && row_blocks < rows / kRowBlock) {
    ++row_blocks;
  }

  const Buffer sums((parts - 1) * size);
  call.threads.for_each(parts * row_blocks * column_blocks, [&](Index item) {
    const Index part = item / row_blocks / column_blocks;
    const Range own_tiles = part_of(tiles, row_blocks, item / column_blocks % row_blocks);
    const Range own_panels = part_of(panels, column_blocks, item % column_blocks);
    multiply_block(left, right, own_tiles.times(kTileRows, rows), own_panels.times(kPanel, columns),
                   part_of(depth, parts, part),
                   {part ? sums + (part - 1) * size : result, columns});
  });
  if (parts == 1) return;
  call.threads.for_ranges(rows, parts * columns, [&](Range own) {
    const Index at = own.begin * columns;
    for (Index part = 1; part < parts; ++part) {
      add_to(result + at, sums + (part - 1) * size + at, own.size() * columns);
    }
  });
}

}  // namespace burnjax
