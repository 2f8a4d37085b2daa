// The product of a few rows with the transpose of a weight, which is read once, where it lies.
#pragma once

#include "weight.h"

namespace burnjax {

constexpr Index kFewRows = 128;  // More would repay packing the weight.

// On the calling thread, in whose scratch memory it lays the rows out.
class FewRows {
 public:
  FewRows(const float* x, Index rows, const Weight& weight);

  // Writes some columns of the result. A column's bits do not depend on the others in the range.
  void multiply(Range columns, Product result) const;

 private:
  enum Method { kDotProducts, kNibbles, kTiles };

  Method choose() const;
  Index layout_size() const;
  void multiply_nibbles(Range columns, Product result) const;
  void multiply_tiles(Range columns, Product result) const;

  const float* x_;
  const Index rows_, depth_;
  const Weight weight_;
  const Method method_;
  const Scratch layout_;
};

// On all threads.
void multiply_few_rows(const Threads& threads, const float* x, Index rows, const Weight& weight,
                       float* y);

}  // namespace burnjax
