// The threads and the memory that a kernel works with.
//
// Results must not depend on the number of threads. So work is split by shape alone wherever the
// split changes the order of a sum.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "simd.h"

namespace burnjax {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  // From a range of blocks to that of the things in them.
  Range times(Index block, Index count) const {
    return {begin * block, std::min(end * block, count)};
  }
};

// One of `parts` nearly equal parts of `count` things.
inline Range part_of(Index count, Index parts, Index part) {
  return {count * part / parts, count * (part + 1) / parts};
}

// One of the blocks of `size` things, of which the last may be short.
inline Range block_of(Index count, Index size, Index block) {
  return {block * size, std::min(count, (block + 1) * size)};
}

// How many parts are worth a thread each, for a pass over so many floats.
inline Index parts_for(Index floats, Index max_parts) {
  return std::clamp<Index>(floats / 16384, 1, max_parts);
}

struct Threads {
  Index count;
  std::function<void(std::function<void()>)> schedule;

  // Calls `work(item)` for each item, in any order, and returns when all are done. Then it throws
  // the first exception that any of them threw.
  void for_each(Index items, const std::function<void(Index)>& work) const;
  // Likewise for ranges of `rows` rows, each of which touches about `floats` floats.
  void for_ranges(Index rows, Index floats, const std::function<void(Range)>& work) const;
};

// Uninitialized floats, aligned to a cache line. Their memory serves later buffers too.
class Buffer {
 public:
  explicit Buffer(Index size = 0);
  operator float*() const { return data_.get(); }
  float* get() const { return data_.get(); }

 private:
  struct Release {
    std::size_t bytes;
    void operator()(float* data) const;
  };
  std::unique_ptr<float, Release> data_;
};

struct Zeros : Buffer {
  explicit Zeros(Index size) : Buffer(size) { std::fill_n(static_cast<float*>(*this), size, 0.0f); }
};

// A small local buffer. The thread keeps its memory, which is thus still in the cache next time.
class Scratch {
 public:
  explicit Scratch(Index size);
  Scratch(const Scratch&) = delete;
  ~Scratch();
  operator float*() const { return data_; }
  float* get() const { return data_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  float* data_;
};

}  // namespace burnjax
