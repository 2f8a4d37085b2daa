// Products of a few rows with a weight that is read once, where it lies, on the calling thread.
#pragma once

#include "runtime.h"

namespace burnjax {

// So many rows of the weight are read side by side.
constexpr int kOutputs = 4;
using Outputs = std::array<Index, kOutputs>;

// Each kind of weight calls `body(at, lanes, vector_of)` along some of its rows.
struct Floats {
  const float* data;
  Index depth;

  template <class Body>
  INLINE void visit(const Outputs& rows, Body body) const {
    for_vectors(depth, [&](Index at, auto lanes) {
      body(at, lanes, [&](int j) { return lanes.load(data + rows[j] * depth + at); });
    });
  }
};

template <int kBits>
struct Quantized {
  const std::int8_t* data;
  const float* scales;
  Index blocks, bytes;

  template <class Body>
  INLINE void visit(const Outputs& rows, Body body) const {
    for (Index block = 0; block < blocks; ++block) {
      const std::int8_t* from[kOutputs];
      Vec scale[kOutputs];
      UNROLL for (int j = 0; j < kOutputs; ++j) {
        from[j] = data + (rows[j] * blocks + block) * bytes;
        scale[j] = splat(scales[rows[j] * blocks + block]);
      }
      for (Index byte = 0; byte < bytes; byte += kLanes) {
        const Index at = block * bytes * 8 / kBits + byte;
        auto read = [&](Index at, auto level_of) {
          body(at, AllLanes{}, [&](int j) {
            return __builtin_convertvector(level_of(load_bytes(from[j] + byte)), Vec) * scale[j];
          });
        };
        if constexpr (kBits == 8) {
          read(at, [](Ints x) { return x; });
        } else {
          read(at, [](Ints x) { return Ints(Bits(x) << 28) >> 28; });
          read(at + bytes, [](Ints x) { return x >> 4; });
        }
      }
    }
  }
};

template <int Rows, class Weights>
void dot_products(const float* x, Index depth, const Weights weights, const Outputs outputs,
                  float* y, Index columns) {
  Vec sums[Rows][kOutputs] = {};
  weights.visit(outputs, [&](Index at, auto lanes, auto vector_of) {
    Vec inputs[Rows];
    UNROLL for (int i = 0; i < Rows; ++i) inputs[i] = lanes.load(x + i * depth + at);
    UNROLL for (int j = 0; j < kOutputs; ++j) {
      const Vec weight = vector_of(j);
      UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] += inputs[i] * weight;
    }
  });
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int j = 0; j < kOutputs; ++j) y[i * columns + outputs[j]] = sum_lanes(sums[i][j]);
  }
}

// The columns `own` of `x @ weights.T`.
template <class Weights>
void gemv(const float* x, Index rows, Index depth, const Weights& weights, Range own, float* y,
          Index columns) {
  // Rows that lie far apart make long runs of memory, which the CPU fetches ahead.
  const Index run = ceil_div(own.size(), kOutputs);
  for (Index step = 0; step < run; ++step) {
    Outputs outputs;
    for (int j = 0; j < kOutputs; ++j) {
      outputs[j] = std::min(own.begin + j * run + step, own.end - 1);
    }
    for (Index i = 0; i < rows; i += 2) {
      const auto tile = i + 1 < rows ? dot_products<2, Weights> : dot_products<1, Weights>;
      tile(x + i * depth, depth, weights, outputs, y + i * columns, columns);
    }
  }
}

}  // namespace burnjax
