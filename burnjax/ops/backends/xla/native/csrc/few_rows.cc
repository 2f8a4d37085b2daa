#include "few_rows.h"

#include <atomic>
#include <cmath>

namespace burnjax {
namespace {

constexpr Index kMaxDotRows = 6;  // So few would waste most lanes of a tile, or not repay a copy.
constexpr Index kMaxNibbleRows = 5;  // Each reads the weight anew.
constexpr Index kStreamedRows = 24;  // Of the weight, in one product.

// Calls `body(outputs)` until it has had all. Those that it gets together lie far apart, which
// makes long runs of memory that the CPU fetches ahead.
template <class Body>
INLINE void for_outputs(Range all, Body body) {
  const Index run = ceil_div(all.size(), kOutputs);
  for (Index step = 0; step < run; ++step) {
    Outputs outputs;
    for (int j = 0; j < kOutputs; ++j) {
      outputs[j] = std::min(all.begin + j * run + step, all.end - 1);
    }
    body(outputs);
  }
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
      UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] += inputs[i] * weight;
    }
  });
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int j = 0; j < kOutputs; ++j) result.row(i)[outputs[j]] = sum_lanes(sums[i][j]);
  }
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

FewRows::FewRows(const float* x, Index rows, const Weight& weight)
    : x_(x),
      rows_(rows),
      depth_(weight.width),
      weight_(weight),
      method_(choose()),
      layout_(layout_size()) {
  for (Index i = 0; method_ == kNibbles && i < rows; ++i) {
    Nibbles::lay_out(x + i * depth_, weight, layout_ + i * Nibbles::size(weight));
  }
  for (Index i = 0; method_ == kTiles && i < rows; i += kPanel) {
    const Index count = std::min(kPanel, rows - i);
    if (count % kLanes) std::fill_n(layout_ + i * depth_, depth_ * kPanel, 0.0f);
    transpose_matrix(x + i * depth_, depth_, count, depth_, layout_ + i * depth_, kPanel);
  }
}

FewRows::Method FewRows::choose() const {
  if (weight_.bits == 4) return rows_ <= kMaxNibbleRows ? kNibbles : kTiles;
  return rows_ <= (weight_.bits == 32 ? 1 : 2) * kMaxDotRows ? kDotProducts : kTiles;
}

Index FewRows::layout_size() const {
  if (method_ == kDotProducts) return 0;
  return method_ == kTiles ? packed_size(depth_, rows_) : rows_ * Nibbles::size(weight_);
}

void FewRows::multiply(Range columns, Product result) const {
  if (method_ == kTiles) return multiply_tiles(columns, result);
  if (method_ == kNibbles) return multiply_nibbles(columns, result);
  weight_.with_format([&](auto format) {
    using Format = decltype(format);
    for_outputs(columns, [&](const Outputs& outputs) {
      constexpr std::array kTiles{dot_products<1, Format>, dot_products<2, Format>,
                                  dot_products<3, Format>};
      for (Index i = 0; i < rows_; i += kTiles.size()) {
        kTiles[std::min<Index>(kTiles.size(), rows_ - i) - 1](
            x_ + i * depth_, depth_, format, outputs, {result.row(i), result.row_stride});
      }
    });
  });
}

void FewRows::multiply_nibbles(Range columns, Product result) const {
  for_outputs(columns, [&](const Outputs& outputs) {
    for (Index i = 0; i < rows_; ++i) {
      Nibbles::multiply(layout_ + i * Nibbles::size(weight_), weight_, outputs, result.row(i));
    }
  });
  // The offset turns an infinity into a NaN.
  for (Index i = 0; i < rows_; ++i) {
    FiniteCheck check;
    check.see(result.row(i) + columns.begin, columns.size());
    if (check.passed()) continue;
    for (Index j = columns.begin; j < columns.end; ++j) {
      if (std::isfinite(result.row(i)[j])) continue;
      dot_products<1>(x_ + i * depth_, depth_, weight_.quantized<4>(), {j, j, j, j},
                      {result.row(i), 0});
    }
  }
}

// As (weight @ x.T).T, so that only the rows of `x` are packed.
void FewRows::multiply_tiles(Range columns, Product result) const {
  const Index filled = round_up(rows_, kLanes), stride = padded_stride(rows_);
  const Scratch sums(kOwnColumns * stride), copy(weight_.copy_size(kStreamedRows, depth_));
  const Panels inputs{layout_, kPanel, depth_ * kPanel};
  for (Index first = columns.begin; first < columns.end; first += kOwnColumns) {
    const Index count = std::min(kOwnColumns, columns.end - first);
    for (Index j = 0; j < count; j += kStreamedRows) {
      const Range own{first + j, first + std::min(j + kStreamedRows, count)};
      const Matrix floats = weight_.read(own, {0, depth_}, copy);
      const auto* next = reinterpret_cast<const float*>(weight_.row(own.end));
      burnjax::multiply({own.size(), filled, depth_}, Streamed{floats, next - floats.data}, inputs,
                        {sums + j * stride, stride});
    }
    transpose_matrix(sums, stride, count, rows_, result.data + first, result.row_stride);
  }
}

// Each thread lays the rows out for itself, which is sooner done than reading another's cache.
void multiply_few_rows(const Threads& threads, const float* x, Index rows, const Weight& weight,
                       float* y) {
  const Index columns = weight.height, units = ceil_div(columns, kStreamedRows);
  const Index parts =
      parts_for(rows * weight.width * columns / 2, std::min(units, 4 * threads.count));
  std::atomic<Index> next{0};
  threads.for_each(std::min(parts, threads.count), [&](Index) {
    if (next >= parts) return;
    const FewRows product(x, rows, weight);
    for (Index part; (part = next++) < parts;) {
      product.multiply(part_of(units, parts, part).times(kStreamedRows, columns), {y, columns});
    }
  });
}

}  // namespace burnjax
