// The matrix product that the kernels are built on. It runs on the calling thread.
#pragma once

#include "stored.h"

namespace burnjax {

// A tile of the result stays in registers: 6 rows of one panel.
constexpr Index kTileRows = 6;
constexpr Index kPanel = kRegisters / 8 * kLanes;
constexpr Index kDepthBlock = 288;  // So much of a panel stays in the L1 cache.

// `[rows, depth]` times `[depth, columns]`.
struct ProductSize {
  Index rows, columns, depth;
};

// A left operand. It is read one float at a time, so it may be transposed.
struct Matrix {
  const float* data;
  Index row_stride, depth_stride = 1;

  const float* row(Index i) const { return data + i * row_stride; }
  Index offset(Index k) const { return k * depth_stride; }
  Matrix from_row(Index i) const { return {row(i), row_stride, depth_stride}; }
  Matrix from_depth(Index k) const { return {data + offset(k), row_stride, depth_stride}; }
  Matrix transposed() const { return {data, depth_stride, row_stride}; }
};

// A row-major left operand that is read once. Its tiles fetch the memory `ahead` of what they read.
struct Streamed : Matrix {
  Index ahead;

  Index offset(Index k) const { return k; }
  Streamed from_depth(Index k) const { return {Matrix::from_depth(k), ahead}; }
};

// A left operand with `data[rows[i] + offsets[k]]` at (i, k), such as the patches of an image.
struct Gathered {
  const float* data;
  const Index *rows, *offsets;

  const float* row(Index i) const { return data + rows[i]; }
  Index offset(Index k) const { return offsets[k]; }
  Gathered from_depth(Index k) const { return {data, rows, offsets + k}; }
};

// A right operand, in panels of `kPanel` columns. Its rows must be readable in whole vectors.
// By default it is a row-major matrix where it lies.
struct Panels {
  const float* data;
  Index depth_stride, panel_stride = kPanel;
  // Whether each float, as of the left operand, is two bfloat16 along the depth, and counts as one.
  bool has_pairs = false;

  Panels from_depth(Index k) const { return from(k * depth_stride); }
  Panels from_column(Index j) const { return from(j / kPanel * panel_stride); }
  Panels from(Index offset) const { return {data + offset, depth_stride, panel_stride, has_pairs}; }
};

// Where a product goes: to rows a stride apart, or else to `data + rows[i]`.
struct Product {
  float* data;
  Index row_stride;
  const Index* rows = nullptr;

  float* row(Index i) const { return data + (rows ? rows[i] : i * row_stride); }
};

// Has `compute(product)` write some rows, which are then rounded if they go to bfloat16.
template <class Compute>
void write_rows(Index count, Index columns, FloatPointer to, Index row_stride, const Index* rows,
                Compute compute) {
  const Index stride = round_up(columns, kCacheLine);
  const Scratch sums(to.is_bfloat16 ? count * stride : 0);
  compute(to.is_bfloat16 ? Product{sums, stride} : Product{to.as<float>(), row_stride, rows});
  for (Index i = 0; to.is_bfloat16 && i < count; ++i) {
    convert(sums + i * stride, columns, to.as<Bfloat16>() + (rows ? rows[i] : i * row_stride));
  }
}

// Names memory that this thread will need after its next products. Those fetch it a little at a
// time while they compute, which hides the wait. Only the last few such hints are kept.
void prefetch_in_products(const float* data, Index size, Index rows = 1, Index row_stride = 0);

// With `adds`, the product is added to what is there.
void multiply(ProductSize size, Matrix left, Panels right, Product result, bool adds = false);
void multiply(ProductSize size, Streamed left, Panels right, Product result, bool adds = false);
void multiply(ProductSize size, Gathered left, Panels right, Product result, bool adds = false);

// As `transpose`, but in squares of whole vectors, and a row of those at a time.
void transpose_matrix(const float* from, Index stride, Index rows, Index columns, float* to,
                      Index to_stride);

constexpr Index packed_size(Index depth, Index columns) {
  return depth * round_up(columns, kPanel);
}

// Copies `[depth, columns]` so that each panel is one run of memory. One stride must be 1.
Panels pack(Matrix matrix, Index depth, Index columns, float* to);

// Pairs the neighbouring rows of such panels, or of a matrix, where they lie.
Panels pair_rows(Panels panels, Index depth, Index columns);

}  // namespace burnjax
