// The product of a few rows with the transpose of a weight, which is read once, where it lies.
#pragma once

#include "block_product.h"

namespace burnjax {

constexpr Index kFewRows = 128;  // More would repay packing the weight.

// On the calling thread, in whose scratch memory it lays the rows out.
class FewRows {
 public:
  FewRows(FloatPointer x, Index rows, const Weight& weight);

  // Writes some columns of the result. A column's bits do not depend on the others in the range.
  void multiply(Range columns, FloatPointer result, Index row_stride) const;

 private:
  enum Method { kDotProducts, kPairs, kNibbles, kTiles };

  Method choose(bool is_bfloat16) const;
  Index layout_size() const;
  void multiply_by_dot_products(const Weight& weight, Index columns, Product result) const;
  void multiply_nibbles(const Weight& weight, Index columns, Product result) const;
  void multiply_tiles(const Weight& weight, Index columns, Product result) const;

  const Index rows_, depth_;
  const Weight weight_;
  const Method method_;
  const Scratch widened_;
  const float* x_;
  const Scratch layout_;
};

// On all threads.
void multiply_few_rows(const Threads& threads, FloatPointer x, Index rows, const Weight& weight,
                       FloatPointer y);

}  // namespace burnjax
