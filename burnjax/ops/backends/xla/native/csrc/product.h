// The matrix product that the kernels are built on. It runs on the calling thread.
#pragma once

#include "runtime.h"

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

  Panels from_depth(Index k) const { return {data + k * depth_stride, depth_stride, panel_stride}; }
  Panels from_column(Index j) const {
    return {data + j / kPanel * panel_stride, depth_stride, panel_stride};
  }
};

// Where a product goes: to rows a stride apart, or else to `data + rows[i]`.
struct Product {
  float* data;
  Index row_stride;
  const Index* rows = nullptr;

  float* row(Index i) const { return data + (rows ? rows[i] : i * row_stride); }
};

// Names memory that this thread will need after its next products. Those fetch it a little at a
// time while they compute, which hides the wait. Only the last few such hints are kept.
void prefetch_in_products(const float* data, Index size, Index rows = 1, Index row_stride = 0);
// Likewise for a block of a matrix, which may be transposed.
void prefetch_in_products(Matrix matrix, Index rows, Index depth);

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

// A packed block of the right operand stays in a thread's L2 cache, beside a block of the left one.
constexpr Index kOwnRows = 96, kOwnColumns = 256;

// For the CPU's dot product of bfloat16: puts a panel's second half of rows into its first.
void pair_rows(float* panel, Index depth);

// A right operand that is packed a block at a time, or has been.
class PanelSource {
 public:
  // The first `columns` of some rows. If they need packing, that is into `to`.
  virtual Panels panels(Range depths, Index columns, float* to) const = 0;
  virtual void prefetch(Range, Index) const {}
  virtual bool is_packed() const { return false; }

  // Whether the panels have been through `pair_rows`. The left operand then holds bfloat16 too.
  bool has_pairs = false;
};

// Some columns of a whole operand of `width`, packed in equal blocks of up to `kDepthBlock` rows.
class Packed final : public PanelSource {
 public:
  Packed(float* data, Index width, Index column, bool pairs)
      : data_(data), width_(width), column_(column) {
    has_pairs = pairs;
  }

  float* at(Range depths) const {
    return data_ + packed_size(depths.begin, width_) + column_ * depths.size();
  }
  Panels panels(Range depths, Index, float*) const override {
    return {at(depths), kPanel, depths.size() * kPanel};
  }
  bool is_packed() const override { return true; }

 private:
  float* data_;
  Index width_, column_;
};

// The left operand may be transposed. Unless it is packed, the right one has at most `kOwnColumns`.
void multiply_block(ProductSize size, Matrix left, const PanelSource& right, Product result);

}  // namespace burnjax
