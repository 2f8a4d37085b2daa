// Floats as they are stored: in float32 or in bfloat16. Either is summed in float32.
#pragma once

#include "runtime.h"

namespace burnjax {

struct FloatPointer {
  void* data;
  bool is_bfloat16;

  FloatPointer(const void* start, bool is_narrow)
      : data(const_cast<void*>(start)), is_bfloat16(is_narrow) {}
  FloatPointer(const float* floats) : FloatPointer(floats, false) {}

  FloatPointer operator+(Index count) const {
    return {static_cast<char*>(data) + count * (is_bfloat16 ? 2 : 4), is_bfloat16};
  }
  template <class Float>
  Float* as() const {
    return static_cast<Float*>(data);
  }
  // Calls `use` with a pointer of the right type.
  template <class Use>
  auto visit(Use use) const {
    return is_bfloat16 ? use(as<Bfloat16>()) : use(as<float>());
  }
};

inline void clear(FloatPointer to, Index size) {
  std::memset(to.data, 0, size * (to.is_bfloat16 ? 2 : 4));
}

void convert(FloatPointer from, Index size, FloatPointer to);

// For the CPU's dot product, each float of `to` gets a bfloat16 of `first` and one of `second`.
// Without that, it gets a zero.
template <class Float>
INLINE void pair(const Float* first, const Float* second, Index size, float* to) {
  for_vectors(size, [&](Index at, auto lanes) {
    const Vec a = lanes.load(first + at), b = second ? lanes.load(second + at) : Vec{};
    constexpr bool kIsExact = std::is_same_v<Float, Bfloat16>;
    lanes.store(to + at, kIsExact ? paired(a, b) : paired(to_bfloat16(a), to_bfloat16(b)));
  });
}

}  // namespace burnjax
