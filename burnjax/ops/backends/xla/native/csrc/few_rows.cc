#include "few_rows.h"

#include <atomic>
#include <cmath>

namespace burnjax {
namespace {

constexpr Index kMaxDotRows = 6;  // So few would waste most lanes of a tile, or not repay a copy.
constexpr Index kMaxPairRows = 36;
constexpr Index kMaxNibbleRows = 5;  // Each reads the weight anew.
constexpr Index kStreamedRows = 24;  // Of the weight, in one product.

// Calls `body(outputs)` until it has had all. Those that it gets together lie far apart, which
// makes long runs of memory that the CPU fetches ahead.
template <class Body>
INLINE void for_outputs(Index count, Body body) {
  const Index run = ceil_div(count, kOutputs);
  for (Index step = 0; step < run; ++step) {
    Outputs outputs;
    for (int j = 0; j < kOutputs; ++j) outputs[j] = std::min(j * run + step, count - 1);
    body(outputs);
  }
}

// Adjacent bfloat16 weights, for the CPU's dot product. The inputs are in such pairs too.
struct Pairs : Floats<float> {
  template <class Body>
  INLINE void visit(const Outputs& rows, Range columns, Body body) const {
    Floats::visit(rows, columns, [&](Index at, auto lanes, auto vector_of) {
      for (const Index row : rows) __builtin_prefetch(data + (row + 1) * width + at);
      body(at, lanes, vector_of);
    });
  }
};

template <class Format>
INLINE Vec add_products(const Format&, Vec sums, Vec inputs, Vec weights) {
  if constexpr (std::is_same_v<Format, Pairs> && kHasDotProducts) {
    return add_dot_products(sums, Bits(inputs), Bits(weights));
  }
  return sums + inputs * weights;
}

template <int Rows, class Format>
void dot_products(const float* x, Index depth, const Format format, const Outputs outputs,
                  Product result) {
  Vec sums[Rows][kOutputs] = {};
  format.visit(outputs, {0, depth}, [&](Index at, auto lanes, auto vector_of) {
    Vec inputs[Rows];
    UNROLL for (int i = 0; i < Rows; ++i) inputs[i] = lanes.load(x + i * depth + at);
    UNROLL for (int j = 0; j < kOutputs; ++j) {
      const Vec weight = vector_of(j);
      UNROLL for (int i = 0; i < Rows; ++i) {
        sums[i][j] = add_products(format, sums[i][j], inputs[i], weight);
      }
    }
  });
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int j = 0; j < kOutputs; ++j) result.row(i)[outputs[j]] = sum_lanes(sums[i][j]);
  }
}

// Takes up to as many rows of `x` at a time as there are `Rows`, which count from 0.
template <class Format, int... Rows>
void all_dot_products(const float* x, Index rows, Index depth, const Format format, Index columns,
                      Product result, std::integer_sequence<int, Rows...>) {
  constexpr std::array kTiles{dot_products<Rows + 1, Format>...};
  for_outputs(columns, [&](const Outputs& outputs) {
    for (Index i = 0; i < rows; i += kTiles.size()) {
      kTiles[std::min<Index>(kTiles.size(), rows - i) - 1](x + i * depth, depth, format, outputs,
                                                           {result.row(i), result.row_stride});
    }
  });
}

// With 4 bits, each lane holds 8 weights as they are stored, and a mask picks one at a time. That
// leaves it too large by a power of 16, and by an offset of 8 that spares extending its sign. The
// inputs make up for both, so nothing is rounded, as it would be for an integer dot product.
class Nibbles {
 public:
  static constexpr Index kQuads = kLanes / 4;  // Four lanes are 16 bytes, which share a scale.
  // For each vector of a weight's row: an input for each nibble, the offsets' sum, and the blocks.
  static constexpr Index kRecord = 10 * kLanes;
  static Index size(const Weight& weight) { return ceil_div(weight.width, 8 * kLanes) * kRecord; }

  static void lay_out(const float* x, const Weight& weight, float* to) {
    const Index bytes = weight.row_bytes() / weight.blocks;
    std::fill_n(to + size(weight) - kRecord, kRecord, 0.0f);
    for (std::int32_t block = 0, word = 0; block < weight.blocks; ++block, x += 2 * bytes) {
      for (Index byte = 0; byte < bytes; byte += 4, ++word) {
        float *lane = to + word / kLanes * kRecord + word % kLanes, total = 0;
        UNROLL for (int i = 0; i < 8; ++i) {
          const float input = x[i % 2 * bytes + byte + i / 2];
          lane[i * kLanes] = input / (1 << i % 4 * 4), total += input;
        }
        lane[8 * kLanes] = -8 * total;
        std::memcpy(lane + 9 * kLanes, &block, sizeof block);
      }
    }
  }

  static void multiply(const float* record, const Weight& weight, const Outputs outputs, float* y) {
    const float *words[kOutputs], *scales[kOutputs];
    UNROLL for (int j = 0; j < kOutputs; ++j) {
      words[j] = reinterpret_cast<const float*>(weight.row(outputs[j]));
      scales[j] = weight.scales + outputs[j] * weight.blocks;
    }
    Vec sums[kOutputs] = {};
    for_vectors(weight.width / 8, [&](Index at, auto lanes) {
      Bits levels[kOutputs];
      Vec parts[kOutputs];
      UNROLL for (int j = 0; j < kOutputs; ++j) {
        __builtin_prefetch(words[j] + at + 4 * kCacheLine);
        levels[j] = Bits(lanes.load(words[j] + at)) ^ 0x88888888u;
        parts[j] = load(record + 8 * kLanes);
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        const Vec inputs = load(record + i * kLanes);
        UNROLL for (int j = 0; j < kOutputs; ++j) {
          if (i == 4) levels[j] >>= 16;
          parts[j] += __builtin_convertvector(Ints(levels[j] & 0xfu << i % 4 * 4), Vec) * inputs;
          parts[j] = rounded(parts[j]);  // Or else GCC finishes one sum before it starts the next.
        }
      }
      const Ints blocks = load<Ints>(record + 9 * kLanes);
      UNROLL for (int j = 0; j < kOutputs; ++j) {
        Vec scale = splat(scales[j][blocks[0]]);
        UNROLL for (int quad = 1; quad < kQuads; ++quad) {
          scale = FirstLanes{4 * quad}.mask() ? scale : splat(scales[j][blocks[4 * quad]]);
        }
        sums[j] += parts[j] * scale;
      }
      record += kRecord;
    });
    UNROLL for (int j = 0; j < kOutputs; ++j) y[outputs[j]] = sum_lanes(sums[j]);
  }
};

}  // namespace

FewRows::FewRows(FloatPointer x, Index rows, const Weight& weight)
    : rows_(rows),
      depth_(weight.width),
      weight_(weight),
      method_(choose(x.is_bfloat16)),
      widened_(x.is_bfloat16 && method_ != kPairs ? rows * weight.width : 0),
      x_(x.is_bfloat16 && method_ != kPairs ? widened_ : x.as<float>()),
      layout_(layout_size()) {
  if (x.is_bfloat16 && method_ != kPairs) convert(x, rows * depth_, x_);
  for (Index i = 0; method_ == kNibbles && i < rows; ++i) {
    Nibbles::lay_out(x_ + i * depth_, weight, layout_ + i * Nibbles::size(weight));
  }
  for (Index i = 0; method_ == kTiles && i < rows; i += kPanel) {
    const Index count = std::min(kPanel, rows - i);
    if (count % kLanes) std::fill_n(layout_ + i * depth_, depth_ * kPanel, 0.0f);
    transpose_matrix(x_ + i * depth_, depth_, count, depth_, layout_ + i * depth_, kPanel);
  }
}

FewRows::Method FewRows::choose(bool is_bfloat16) const {
  const bool has_pairs = kHasDotProducts && is_bfloat16 && weight_.bits == 16 && depth_ % 2 == 0;
  if (has_pairs && rows_ <= kMaxPairRows) return kPairs;
  if (weight_.bits == 4) return rows_ <= kMaxNibbleRows ? kNibbles : kTiles;
  return rows_ <= (weight_.bits == 32 ? 1 : 2) * kMaxDotRows ? kDotProducts : kTiles;
}

Index FewRows::layout_size() const {
  if (method_ == kDotProducts || method_ == kPairs) return 0;
  return method_ == kTiles ? packed_size(depth_, rows_) : rows_ * Nibbles::size(weight_);
}

void FewRows::multiply(Range columns, FloatPointer result, Index row_stride) const {
  write_rows(rows_, columns.size(), result + columns.begin, row_stride, nullptr, [&](Product to) {
    const Weight own = weight_.from_row(columns.begin);
    if (method_ == kTiles) return multiply_tiles(own, columns.size(), to);
    if (method_ == kNibbles) return multiply_nibbles(own, columns.size(), to);
    multiply_by_dot_products(own, columns.size(), to);
  });
}

void FewRows::multiply_by_dot_products(const Weight& weight, Index columns, Product result) const {
  if constexpr (kHasDotProducts) {
    if (method_ == kPairs) {
      const Pairs pairs{{static_cast<const float*>(weight.array.data), depth_ / 2}};
      return all_dot_products(x_, rows_, depth_ / 2, pairs, columns, result,
                              std::make_integer_sequence<int, 6>{});
    }
  }
  weight.with_format([&](auto format) {
    all_dot_products(x_, rows_, depth_, format, columns, result,
                     std::make_integer_sequence<int, 3>{});
  });
}

void FewRows::multiply_nibbles(const Weight& weight, Index columns, Product result) const {
  for_outputs(columns, [&](const Outputs& outputs) {
    for (Index i = 0; i < rows_; ++i) {
      Nibbles::multiply(layout_ + i * Nibbles::size(weight), weight, outputs, result.row(i));
    }
  });
  // The offset turns an infinity into a NaN.
  for (Index i = 0; i < rows_; ++i) {
    FiniteCheck check;
    check.see(result.row(i), columns);
    if (check.passed()) continue;
    for (Index j = 0; j < columns; ++j) {
      if (std::isfinite(result.row(i)[j])) continue;
      dot_products<1>(x_ + i * depth_, depth_, weight.quantized<4>(), {j, j, j, j},
                      {result.row(i), 0});
    }
  }
}

// As (weight @ x.T).T, so that only the rows of `x` are packed.
void FewRows::multiply_tiles(const Weight& weight, Index columns, Product result) const {
  const Index filled = round_up(rows_, kLanes), stride = padded_stride(rows_);
  const Scratch sums(kOwnColumns * stride), copy(weight.copy_size(kStreamedRows, depth_));
  const Panels inputs{layout_, kPanel, depth_ * kPanel};
  for (Index first = 0; first < columns; first += kOwnColumns) {
    const Index count = std::min(kOwnColumns, columns - first);
    for (Index j = 0; j < count; j += kStreamedRows) {
      const Range own{first + j, first + std::min(j + kStreamedRows, count)};
      const Matrix floats = weight.read(own, {0, depth_}, copy);
      const auto* next = reinterpret_cast<const float*>(weight.row(own.end));
      burnjax::multiply({own.size(), filled, depth_}, Streamed{floats, next - floats.data}, inputs,
                        {sums + j * stride, stride});
    }
    transpose_matrix(sums, stride, count, rows_, result.data + first, result.row_stride);
  }
}

// Each thread lays the rows out for itself, which is sooner done than reading another's cache.
void multiply_few_rows(const Threads& threads, FloatPointer x, Index rows, const Weight& weight,
                       FloatPointer y) {
  const Index columns = weight.height, units = ceil_div(columns, kStreamedRows);
  const Index parts =
      parts_for(rows * weight.width * columns / 2, std::min(units, 4 * threads.count));
  std::atomic<Index> next{0};
  threads.for_each(std::min(parts, threads.count), [&](Index) {
    if (next >= parts) return;
    const FewRows product(x, rows, weight);
    for (Index part; (part = next++) < parts;) {
      product.multiply(part_of(units, parts, part).times(kStreamedRows, columns), y, columns);
    }
  });
}

}  // namespace burnjax
