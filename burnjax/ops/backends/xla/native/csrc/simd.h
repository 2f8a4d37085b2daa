// Vectors of floats. Only this file knows the instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// GCC has Clang's spelling only from version 12.
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

namespace burnjax {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
#error "The kernels need AVX2 with FMA, AVX-512 or NEON."
#endif

constexpr Index kCacheLine = 16;  // In floats, like every size.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

// Room for `n` floats in an odd number of cache lines, so that rows fall in different cache sets.
constexpr Index padded_stride(Index n) { return (ceil_div(n, kCacheLine) | 1) * kCacheLine; }

template <class Vector = Vec, class T>
INLINE Vector load(const T* from) {
  typedef Vector Unaligned __attribute__((aligned(alignof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class Vector, class T>
INLINE void store(T* to, Vector x) {
  typedef Vector Unaligned __attribute__((aligned(alignof(T))));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// Signed bytes, one a lane. GCC would widen them one at a time.
INLINE Ints load_bytes(const std::int8_t* from) {
#if defined(__AVX512F__)
  return Ints(
      _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// The upper half of a float.
struct Bfloat16 {
  std::uint16_t bits;

  operator float() const {
    const std::uint32_t all = std::uint32_t{bits} << 16;
    float x;
    std::memcpy(&x, &all, sizeof x);
    return x;
  }
};

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Vec widen(Halves x) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(vshll_n_u16(x, 16));
#endif
}

// Rounds to the nearest, and ties to even.
INLINE Vec to_bfloat16(Vec x) {
  const Bits bits = Bits(x), nearest = bits + 0x7fff + (bits >> 16 & 1);
  return Vec((x == x ? nearest : bits | 0x400000) & 0xffff0000u);
}

INLINE Halves narrow(Vec x) {
#if defined(__AVX512BF16__)
  return Halves(_mm512_cvtneps_pbh(x));
#else
  return __builtin_convertvector(Bits(to_bfloat16(x)) >> 16, Halves);
#endif
}

// Two bfloat16 in each lane, from floats that hold no more bits.
INLINE Vec paired(Vec a, Vec b) { return Vec(Bits(a) >> 16 | (Bits(b) & 0xffff0000u)); }

// `add_dot_products` adds to each lane of `sums` the products of its two pairs.
#if defined(__AVX512BF16__)
constexpr bool kHasDotProducts = true;
INLINE Vec add_dot_products(Vec sums, Bits a, Bits b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasDotProducts = true;
INLINE Vec add_dot_products(Vec sums, Bits a, Bits b) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
#else
constexpr bool kHasDotProducts = false;
Vec add_dot_products(Vec sums, Bits a, Bits b);
#endif

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

// Keeps a product from being fused into the sum that follows it.
INLINE Vec rounded(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#else
  asm("" : "+w"(x));
#endif
  return x;
}

INLINE float sum_lanes(Vec x) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  for (Index i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

INLINE float max_lanes(Vec x) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  for (Index i = 1; i < kLanes / 4; ++i) quads[0] = quads[0] > quads[i] ? quads[0] : quads[i];
  return std::max(std::max(quads[0][0], quads[0][2]), std::max(quads[0][1], quads[0][3]));
}

// A whole vector of a row.
struct AllLanes {
  static constexpr Index count = kLanes;
  INLINE Vec load(const float* from) const { return burnjax::load(from); }
  INLINE Vec load(const Bfloat16* from) const { return widen(burnjax::load<Halves>(from)); }
  INLINE void store(float* to, Vec x) const { burnjax::store(to, x); }
  INLINE void store(Bfloat16* to, Vec x) const { burnjax::store(to, narrow(x)); }
  INLINE Vec keep(Vec x) const { return x; }
};

// The end of a row. The other lanes load as zero, and their memory is not touched.
struct FirstLanes {
  Index count;

  INLINE Ints mask() const {
    static constexpr std::int32_t numbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    return burnjax::load<Ints>(numbers) < std::int32_t(count);
  }
  INLINE Vec keep(Vec x) const { return mask() ? x : Vec{}; }

  // AddressSanitizer does not see masked instructions.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  INLINE Vec load(const Bfloat16* from) const {
    return widen(Halves(_mm256_maskz_loadu_epi16((1 << count) - 1, from)));
  }
  INLINE void store(Bfloat16* to, Vec x) const {
    _mm256_mask_storeu_epi16(to, (1 << count) - 1, __m256i(narrow(x)));
  }
#else
  Vec load(const Bfloat16* from) const {
    Halves x{};
    std::memcpy(&x, from, count * sizeof(Bfloat16));
    return widen(x);
  }
  void store(Bfloat16* to, Vec x) const {
    const Halves halves = narrow(x);
    std::memcpy(to, &halves, count * sizeof(Bfloat16));
  }
#endif

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
  INLINE void store(float* to, Vec x) const { _mm512_mask_storeu_ps(to, (1 << count) - 1, x); }
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  INLINE Vec load(const float* from) const { return _mm256_maskload_ps(from, __m256i(mask())); }
  INLINE void store(float* to, Vec x) const { _mm256_maskstore_ps(to, __m256i(mask()), x); }
#else
  Vec load(const float* from) const {
    Vec x{};
    std::memcpy(&x, from, count * sizeof(float));
    return x;
  }
  void store(float* to, Vec x) const { std::memcpy(to, &x, count * sizeof(float)); }
#endif
};

// Calls `body(at, lanes)` for each vector of a row of `size` floats.
template <class Body>
INLINE void for_vectors(Index size, Body body) {
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, AllLanes{});
  if (at < size) body(at, FirstLanes{size - at});
}

// Calls `body(at, lanes, count)` for runs of `count` vectors, whose sums can overlap in time.
template <class Body>
INLINE void for_vector_runs(Index size, Body body) {
  Index at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    body(at, AllLanes{}, std::integral_constant<int, 4>{});
  }
  for_vectors(size - at, [&](Index rest, auto lanes) {
    body(at + rest, lanes, std::integral_constant<int, 1>{});
  });
}

template <class From, class To>
INLINE void convert(const From* from, Index size, To* to) {
  for_vectors(size, [&](Index at, auto lanes) { lanes.store(to + at, lanes.load(from + at)); });
}

INLINE void copy(const float* from, Index size, float* to) { convert(from, size, to); }

INLINE void add_to(float* total, const float* x, Index size) {
  for_vectors(size, [&](Index at, auto lanes) {
    lanes.store(total + at, lanes.load(total + at) + lanes.load(x + at));
  });
}

// Remembers whether it was shown a NaN or an infinity, whose product with zero is NaN.
struct FiniteCheck {
  Vec zeros{};
  INLINE void see(Vec x) { zeros += x * 0.0f; }
  void see(const float* x, Index size) {
    for_vectors(size, [&](Index at, auto lanes) { see(lanes.load(x + at)); });
  }
  bool passed() const { return sum_lanes(zeros) == 0; }
};

INLINE Quad load_quad(const float* from) { return load<Quad>(from); }
INLINE Quad load_quad(const Bfloat16* from) {
  using Words = std::uint64_t __attribute__((vector_size(16)));
  using Eight = std::uint16_t __attribute__((vector_size(16)));
  std::uint64_t word;
  std::memcpy(&word, from, sizeof word);
  const Eight zeros{}, halves = Eight(Words{word, 0});
  return Quad(SHUFFLE(zeros, halves, 0, 8, 1, 9, 2, 10, 3, 11));
}

// Writes column `j` of a matrix to the row that starts at `row_of(j)`.
template <class Float, class RowOf>
INLINE void transpose(const Float* from, Index stride, Index rows, Index columns, RowOf row_of) {
  const Index quad_rows = rows & ~3, quad_columns = columns & ~3;
  for (Index j = 0; j < quad_columns; j += 4) {
    float* to[4] = {row_of(j), row_of(j + 1), row_of(j + 2), row_of(j + 3)};
    for (Index i = 0; i < quad_rows; i += 4) {
      Quad x[4];
      UNROLL for (int k = 0; k < 4; ++k) x[k] = load_quad(from + (i + k) * stride + j);
      Quad low01 = SHUFFLE(x[0], x[1], 0, 4, 1, 5), high01 = SHUFFLE(x[0], x[1], 2, 6, 3, 7);
      Quad low23 = SHUFFLE(x[2], x[3], 0, 4, 1, 5), high23 = SHUFFLE(x[2], x[3], 2, 6, 3, 7);
      store(to[0] + i, SHUFFLE(low01, low23, 0, 1, 4, 5));
      store(to[1] + i, SHUFFLE(low01, low23, 2, 3, 6, 7));
      store(to[2] + i, SHUFFLE(high01, high23, 0, 1, 4, 5));
      store(to[3] + i, SHUFFLE(high01, high23, 2, 3, 6, 7));
    }
    for (Index i = quad_rows; i < rows; ++i) {
      UNROLL for (int k = 0; k < 4; ++k) to[k][i] = from[i * stride + j + k];
    }
  }
  for (Index j = quad_columns; j < columns; ++j) {
    float* to = row_of(j);
    for (Index i = 0; i < rows; ++i) to[i] = from[i * stride + j];
  }
}

template <class Float>
INLINE void transpose(const Float* from, Index stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  transpose(from, stride, rows, columns, [=](Index j) { return to + j * to_stride; });
}

// exp(x) as `power * (1 + rest)`, for x in [-87, 88].
struct SplitExp {
  Vec power, rest;

  INLINE explicit SplitExp(Vec x) {
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
    constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
    Vec rounded = x * kLog2E + kRounder, n = rounded - kRounder;
    Vec r = x - n * kLn2High - n * kLn2Low;
    Vec series = (((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    power = Vec(Bits(rounded) << 23);
    rest = series * (r * r) + r;
  }
};

// For x up to 88.
INLINE Vec exp(Vec x) {
  SplitExp e(x);
  return x < -87.0f ? Vec{} : e.power * e.rest + e.power;
}

INLINE Vec sigmoid(Vec x) {
  Vec small = exp(-abs(x));
  return (x >= 0 ? splat(1) : small) / (1 + small);
}

// Through exp(x) - 1, which keeps the digits of a small result.
INLINE Vec tanh(Vec x) {
  SplitExp e(max(splat(-40), -2 * abs(x)));
  Vec less_one = e.power * e.rest + (e.power - 1), size = -less_one / (2 + less_one);
  return x < 0 ? -size : size;
}

// While it lives, this thread treats denormals as zero, as XLA's own code does.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlags); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlags = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t flags) { _mm_setcsr(flags); }
#else
  static constexpr std::uint64_t kFlags = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(std::uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#endif
  std::uint64_t saved_;
};

}  // namespace burnjax
