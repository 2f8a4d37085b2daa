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

// A left operand of which each float is two bfloat16, as those of the panels are.
struct Pairs : Matrix {
  Pairs from_depth(Index k) const { return {Matrix::from_depth(k)}; }
};

template <class Left>
INLINE Vec add_products(Vec sums, const float* left, Vec right) {
  if constexpr (std::is_same_v<Left, Pairs>) {
    std::uint32_t pair;
    std::memcpy(&pair, left, sizeof pair);
    return add_dot_products(sums, Bits{} + pair, Bits(right));
  } else {
    return sums + *left * right;
  }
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
  strip.prefetcher.fetch(std::min<Index>(2 + strip.depth * Vectors / 16, 12));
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
        sums[i][j] = add_products<Left>(sums[i][j], rows[i] + offset, factors[j]);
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

constexpr Index kCopyStride = padded_stride(kDepthBlock);

// Read across its rows, a transposed block would crowd the L1 cache.
Matrix row_major(Matrix block, Index rows, Index depth, float* copy) {
  if (block.depth_stride == 1) return block;
  transpose(block.data, block.depth_stride, depth, rows, copy, kCopyStride);
  return {copy, kCopyStride};
}

// Pairs the columns of a row-major block as `pair_rows` does a panel's rows. It may be in `copy`.
void multiply_pairs(ProductSize size, Matrix block, float* copy, Panels right, Product result,
                    bool adds) {
  if constexpr (kHasDotProducts) {
    const Index half = ceil_div(size.depth, 2);
    for (Index i = 0; i < size.rows; ++i) {
      for_vectors(half, [&](Index k, auto lanes) {
        const FirstLanes later{std::min<Index>(+lanes.count, size.depth - half - k)};
        const Vec pairs = paired(lanes.load(block.row(i) + k), later.load(block.row(i) + half + k));
        lanes.store(copy + i * kCopyStride + k, pairs);
      });
    }
    multiply_blocks({size.rows, size.columns, half}, Pairs{{copy, kCopyStride}}, right, result,
                    adds);
  }
}

}  // namespace

void pair_rows(float* panel, Index depth) {
  const Index half = ceil_div(depth, 2) * kPanel;
  for (Index at = 0; at < half; at += kLanes) {
    const Vec later = at + half < depth * kPanel ? load(panel + at + half) : Vec{};
    store(panel + at, paired(load(panel + at), later));
  }
}

void prefetch_in_products(const float* data, Index size, Index rows, Index row_stride) {
  own_prefetcher().add(data, size, rows, row_stride);
}

void prefetch_in_products(Matrix matrix, Index rows, Index depth) {
  if (matrix.depth_stride == 1) {
    own_prefetcher().add(matrix.data, depth, rows, matrix.row_stride);
  } else {
    own_prefetcher().add(matrix.data, rows, depth, matrix.depth_stride);
  }
}

void multiply(ProductSize size, Matrix left, Panels right, Product result, bool adds) {
  multiply_blocks(size, left, right, result, adds);
}

void multiply(ProductSize size, Streamed left, Panels right, Product result, bool adds) {
  multiply_blocks(size, left, right, result, adds);
}

void multiply(ProductSize size, Gathered left, Panels right, Product result, bool adds) {
  multiply_blocks(size, left, right, result, adds);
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
      transpose(matrix.data + matrix.offset(j), matrix.depth_stride, width, depth, to + j * depth,
                kPanel);
    }
  }
  return {to, kPanel, depth * kPanel};
}

void multiply_block(ProductSize size, Matrix left, const PanelSource& right, Product result) {
  const Scratch copy(kOwnRows * kCopyStride),
      packed(right.is_packed() ? 0 : packed_size(kDepthBlock, kOwnColumns));
  // Beside a thread's own packed block, a transposed left one and its copy must fit in the cache.
  const Index max_depth =
      right.is_packed() || left.depth_stride == 1 ? kDepthBlock : kDepthBlock / 2;
  const Index depth_blocks = ceil_div(size.depth, max_depth);
  const Index row_blocks = ceil_div(size.rows, kOwnRows);
  Panels panels{};
  auto blocks_of = [&](Index step) {
    return std::pair{block_of(size.rows, kOwnRows, step % row_blocks),
                     part_of(size.depth, depth_blocks, step / row_blocks)};
  };
  for (Index step = 0; step < depth_blocks * row_blocks; ++step) {
    const auto [rows, depths] = blocks_of(step);
    if (rows.begin == 0) panels = right.panels(depths, size.columns, packed);
    const Matrix block = row_major(left.from_row(rows.begin).from_depth(depths.begin), rows.size(),
                                   depths.size(), copy);
    if (step + 1 < depth_blocks * row_blocks) {
      const auto [next_rows, next_depths] = blocks_of(step + 1);
      prefetch_in_products(left.from_row(next_rows.begin).from_depth(next_depths.begin),
                           next_rows.size(), next_depths.size());
      if (next_rows.begin == 0) right.prefetch(next_depths, size.columns);
    }
    const ProductSize own{rows.size(), size.columns, depths.size()};
    const Product to{result.row(rows.begin), result.row_stride};
    if (right.has_pairs) {
      multiply_pairs(own, block, copy, panels, to, depths.begin > 0);
    } else {
      multiply(own, block, panels, to, depths.begin > 0);
    }
  }
}

}  // namespace burnjax
