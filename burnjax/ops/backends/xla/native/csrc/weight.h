// A weight as it is stored: in float32, in bfloat16, or quantized. It is widened as it is read.
#pragma once

#include "kernel.h"
#include "product.h"

namespace burnjax {

// So many rows of a weight are read side by side.
constexpr int kOutputs = 4;
using Outputs = std::array<Index, kOutputs>;

// Each format calls `body(at, lanes, vector_of)` along some rows, from a whole vector on.
template <class Float>
struct Floats {
  const Float* data;
  Index width;

  template <class Body>
  INLINE void visit(const Outputs& rows, Range columns, Body body) const {
    for_vectors(columns.size(), [&](Index offset, auto lanes) {
      const Index at = columns.begin + offset;
      body(at, lanes, [&](int j) { return lanes.load(data + rows[j] * width + at); });
    });
  }
};

// A row is blocks of `bytes`, each with a scale. With 4 bits, a block's first half is in the low
// bits of its bytes, and the second half in the high bits.
template <int kBits>
struct Quantized {
  const std::int8_t* data;
  const float* scales;
  Index blocks, bytes;

  template <class Body>
  INLINE void visit(const Outputs& rows, Range columns, Body body) const {
    constexpr Index kPasses = 8 / kBits;  // Over a block's bytes.
    for (Index at = columns.begin, pass = at / bytes; at < columns.end; ++pass) {
      const Index block = pass / kPasses, start = pass * bytes;
      const int shift = pass % kPasses ? 24 : 28;
      const std::int8_t* from[kOutputs];
      Vec scale[kOutputs];
      UNROLL for (int j = 0; j < kOutputs; ++j) {
        from[j] = data + (rows[j] * blocks + block) * bytes;
        scale[j] = splat(scales[rows[j] * blocks + block]);
      }
      for (const Index end = std::min(columns.end, start + bytes); at < end; at += kLanes) {
        body(at, AllLanes{}, [&](int j) {
          const Ints all = load_bytes(from[j] + (at - start));
          const Ints levels = kBits == 8 ? all : Ints(Bits(all) << shift) >> 28;
          return __builtin_convertvector(levels, Vec) * scale[j];
        });
      }
    }
  }
};

// A row-major matrix. Any leading dims count as more rows.
struct Weight {
  Index bits;
  Argument array;
  const float* scales;
  Index blocks;  // Of a row, if it is quantized.
  Index height, width;

  Weight(const FloatArray& floats, Index rows)
      : bits(floats.is_bfloat16() ? 16 : 32),
        array(floats),
        scales(),
        blocks(),
        height(rows),
        width(floats.size / rows) {}
  // Takes the call's option "bits", and its inputs "weight" and "scales".
  Weight(const Call& call, Index rank);

  const char* row(Index i) const { return static_cast<const char*>(array.data) + i * row_bytes(); }
  Index row_bytes() const { return width * bits / 8; }
  Weight from_row(Index i) const;

  template <int kBits>
  Quantized<kBits> quantized() const {
    return {static_cast<const std::int8_t*>(array.data), scales, blocks, row_bytes() / blocks};
  }

  template <class Use>
  void with_format(Use use) const {
    if (bits == 32) use(Floats<float>{static_cast<const float*>(array.data), width});
    if (bits == 16) use(Floats<Bfloat16>{static_cast<const Bfloat16*>(array.data), width});
    if (bits == 8) use(quantized<8>());
    if (bits == 4) use(quantized<4>());
  }

  // A block in float32: where it lies, or else in `copy`, which has room for `copy_size`.
  Matrix read(Range rows, Range columns, float* copy) const;
  Index copy_size(Index rows, Index columns) const {
    return bits == 32 ? 0 : rows * padded_stride(columns + 2 * kLanes);
  }
  // Has this thread's next products fetch a block.
  void prefetch(Range rows, Range columns) const;
};

}  // namespace burnjax
