#include "product.h"

#include <utility>

namespace burnjax {
namespace {

constexpr Index kRowBlock = 120;  // So many rows of the left operand stay in the L2 cache.
// A tile of one vector needs more rows, to hide the latency of its sums.
constexpr Index kThinTileRows = 8;

class Prefetcher {
 public:
  void add(const float* data, Index size, Index rows, Index row_stride) {
    if (size <= 0 || rows <= 0) return;
    if (end_ - begin_ == kCapacity) ++begin_;
    regions_[end_++ % kCapacity] = {data, 0, size + kCacheLine - 1, rows, row_stride};
  }

  INLINE void fetch(Index lines) {
    if (begin_ == end_) return;
    Region& region = regions_[begin_ % kCapacity];
    for (; lines > 0; --lines) {
      __builtin_prefetch(region.row + region.at, 0, 2);
      if ((region.at += kCacheLine) < region.size) continue;
      if (--region.rows == 0) return void(++begin_);
      region.at = 0, region.row += region.row_stride;
    }
  }

 private:
  static constexpr std::size_t kCapacity = 8;
  struct Region {
    const float* row;
    Index at, size, rows, row_stride;
  } regions_[kCapacity];
  std::size_t begin_, end_;
};

// Not inlined, or the compiler would look the variable up again in each tile.
__attribute__((noinline)) Prefetcher& own_prefetcher() {
  thread_local Prefetcher prefetcher;
  return prefetcher;
}

template <class Left>
struct Pairs : Left {
  Pairs from_depth(Index k) const { return {Left::from_depth(k)}; }
};

template <class Left>
INLINE Vec add_products(const Left&, Vec sums, const float* left, Vec right) {
  return sums + *left * right;
}

template <class Left>
INLINE Vec add_products(const Pairs<Left>&, Vec sums, const float* left, Vec right) {
  std::uint32_t pair;
  std::memcpy(&pair, left, sizeof pair);
  return add_dot_products(sums, Bits{} + pair, Bits(right));
}

// The product of all rows with one panel.
template <class Left>
struct Strip {
  Left left;
  const float* right;
  Index right_stride, depth;
  Product result;
  Index columns;
  bool adds;
  Prefetcher& prefetcher;
};

template <int Rows, int Vectors, class Left>
INLINE void tile(const Strip<Left>& strip, Index first_row) {
  const float* rows[Rows];
  UNROLL for (int i = 0; i < Rows; ++i) rows[i] = strip.left.row(first_row + i);
  strip.prefetcher.fetch(std::min<Index>(2 + strip.depth * Vectors / 16, 28));
  if (strip.adds) {
    UNROLL for (int i = 0; i < Rows; ++i) {
      for (Index j = 0; j < Vectors * kLanes; j += kCacheLine) {
        __builtin_prefetch(strip.result.row(first_row + i) + j);
      }
    }
  }
  Vec sums[Rows][Vectors] = {};
  const float* right = strip.right;
#pragma GCC unroll 4
  for (Index k = 0; k < strip.depth; ++k, right += strip.right_stride) {
    const Index offset = strip.left.offset(k);
    if constexpr (std::is_same_v<Left, Streamed>) {
      if (k % kCacheLine == 0) {
        UNROLL for (int i = 0; i < Rows; ++i) __builtin_prefetch(rows[i] + k + strip.left.ahead);
      }
    }
    Vec factors[Vectors];
    UNROLL for (int j = 0; j < Vectors; ++j) factors[j] = load(right + j * kLanes);
    UNROLL for (int i = 0; i < Rows; ++i) {
      UNROLL for (int j = 0; j < Vectors; ++j) {
        sums[i][j] = add_products(strip.left, sums[i][j], rows[i] + offset, factors[j]);
      }
    }
  }
  const Index last_lanes = strip.columns - (Vectors - 1) * kLanes;
  UNROLL for (int i = 0; i < Rows; ++i) {
    float* row = strip.result.row(first_row + i);
    UNROLL for (int j = 0; j < Vectors; ++j) {
      float* to = row + j * kLanes;
      if (j < Vectors - 1 || last_lanes == kLanes) {
        store(to, strip.adds ? sums[i][j] + load(to) : sums[i][j]);
      } else {
        const FirstLanes lanes{last_lanes};
        lanes.store(to, strip.adds ? sums[i][j] + lanes.load(to) : sums[i][j]);
      }
    }
  }
}

// Covers the rows with tiles of `Rows` and then of fewer. It evens out the last tiles, since one
// of few rows is slow.
template <int Rows, int Vectors, class Left>
void tiles(const Strip<Left> strip, Index begin, Index end) {
  const Index count = ceil_div(end - begin, Rows), missing = count * Rows - (end - begin);
  for (Index i = missing; i < count; ++i, begin += Rows) tile<Rows, Vectors>(strip, begin);
  if constexpr (Rows > 1) {
    if (begin < end) tiles<Rows - 1, Vectors>(strip, begin, end);
  }
}

template <int Vectors, class Left>
void run_strip(const Strip<Left>& strip, Index begin, Index end) {
  if constexpr (Vectors == 1) {
    tiles<kThinTileRows, 1>(strip, begin, end);
  } else if (strip.columns > (Vectors - 1) * kLanes) {
    tiles<kTileRows, Vectors>(strip, begin, end);
  } else {
    run_strip<Vectors - 1>(strip, begin, end);
  }
}

template <class Left>
void multiply_blocks(ProductSize size, Left left, Panels right, Product result, bool adds) {
  const Index depth_blocks = std::max<Index>(ceil_div(size.depth, kDepthBlock), 1);
  const Index row_block = size.rows < 2 * kRowBlock ? size.rows : kRowBlock;
  Prefetcher& prefetcher = own_prefetcher();
  for (Index block = 0; block < depth_blocks; ++block) {
    const Index k = size.depth * block / depth_blocks;
    const Index depth = size.depth * (block + 1) / depth_blocks - k;
    for (Index i = 0; i < size.rows; i += row_block) {
      for (Index j = 0; j < size.columns; j += kPanel) {
        const Strip<Left> strip{left.from_depth(k),
                                right.from_depth(k).from_column(j).data,
                                right.depth_stride,
                                depth,
                                {result.data + j, result.row_stride, result.rows},
                                std::min(kPanel, size.columns - j),
                                adds || block > 0,
                                prefetcher};
        run_strip<kPanel / kLanes>(strip, i, std::min(size.rows, i + row_block));
      }
    }
  }
}

template <class Left>
void multiply_floats_or_pairs(ProductSize size, Left left, Panels right, Product result,
                              bool adds) {
  if constexpr (kHasDotProducts) {
    if (right.has_pairs) return multiply_blocks(size, Pairs<Left>{left}, right, result, adds);
  }
  multiply_blocks(size, left, right, result, adds);
}

// The lanes of `a` and `b` in turn, from lane `First` of each.
template <int First, int... Lane>
INLINE Vec interleaved(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(a, b, (First + Lane / 2 + Lane % 2 * int(kLanes))...);
}

// A square of up to `kLanes` rows, each of `inputs`. The result's rows are each of `outputs`.
template <class Inputs, class Outputs>
INLINE void transpose_square(const float* from, Index stride, Inputs inputs, float* to,
                             Index to_stride, Outputs outputs) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  constexpr int kHalf = kLanes / 2;
  Vec x[kLanes], mixed[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) {
    x[i] = i < outputs.count ? inputs.load(from + i * stride) : Vec{};
  }
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleaved<0>(x[i], x[i + kHalf], kEach);
      mixed[2 * i + 1] = interleaved<kHalf>(x[i], x[i + kHalf], kEach);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) x[i] = mixed[i];
  }
  UNROLL for (int j = 0; j < kLanes; ++j) {
    if (j < inputs.count) outputs.store(to + j * to_stride, x[j]);
  }
}

}  // namespace

void prefetch_in_products(const float* data, Index size, Index rows, Index row_stride) {
  own_prefetcher().add(data, size, rows, row_stride);
}

void multiply(ProductSize size, Matrix left, Panels right, Product result, bool adds) {
  multiply_floats_or_pairs(size, left, right, result, adds);
}

void multiply(ProductSize size, Streamed left, Panels right, Product result, bool adds) {
  multiply_blocks(size, left, right, result, adds);
}

void multiply(ProductSize size, Gathered left, Panels right, Product result, bool adds) {
  multiply_floats_or_pairs(size, left, right, result, adds);
}

void transpose_matrix(const float* from, Index stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  for_vectors(rows, [&](Index i, auto outputs) {
    for_vectors(columns, [&](Index j, auto inputs) {
      transpose_square(from + i * stride + j, stride, inputs, to + j * to_stride + i, to_stride,
                       outputs);
    });
  });
}

Panels pack(Matrix matrix, Index depth, Index columns, float* to) {
  if (matrix.depth_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      for_vectors(columns, [&](Index j, auto lanes) {
        store(to + j / kPanel * kPanel * depth + k * kPanel + j % kPanel,
              lanes.load(matrix.row(k) + j));
      });
    }
  } else {
    for (Index j = 0; j < columns; j += kPanel) {
      const Index width = std::min(kPanel, columns - j);
      if (width % kLanes) std::fill_n(to + j * depth, depth * kPanel, 0.0f);
      transpose_matrix(matrix.data + matrix.offset(j), matrix.depth_stride, width, depth,
                       to + j * depth, kPanel);
    }
  }
  return {to, kPanel, depth * kPanel};
}

Panels pair_rows(Panels panels, Index depth, Index columns) {
  const Index stride = panels.depth_stride;
  for (Index j = 0; j < columns; j += kPanel) {
    float* rows = const_cast<float*>(panels.from_column(j).data);
    for (Index k = 0; k < depth; k += 2) {
      pair<float>(rows + k * stride, k + 1 < depth ? rows + (k + 1) * stride : nullptr,
                  std::min(kPanel, round_up(columns - j, kLanes)), rows + k / 2 * stride);
    }
  }
  panels.has_pairs = true;
  return panels;
}

}  // namespace burnjax
