// Max pooling along one axis. A winner is the number of the tap that held a window's first maximum,
// or its first NaN.
#include "kernel.h"

namespace burnjax {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

// The arrays as `[outer, along the axis, inner]`.
struct Pool {
  Index axis, taps, stride, dilation, before, after;
  Index length, windows, outer = 1, inner;

  Pool(const Call& call, const Argument& x, const Argument& y)
      : axis(call.option("axis", 0, x.rank - 1)),
        taps(call.option("size", 1, 256)),
        stride(call.option("stride", 1)),
        dilation(call.option("dilation", 1)),
        before(call.option("before")),
        after(call.option("after")),
        length(x.dim(axis)),
        windows((before + length + after - (taps - 1) * dilation - 1 + stride) / stride) {
    for (Index dim = 0; dim < x.rank; ++dim) {
      y.of_rank(x.rank).with_dim(dim, dim == axis ? windows : x.dim(dim));
      if (dim < axis) outer *= x.dim(dim);
    }
    inner = x.size / outer / length;
  }

  // Calls `work(i, columns)` for each outer index, and for parts of the inner ones if those are
  // few.
  template <class Work>
  void for_slices(const Threads& threads, Work work) const {
    const Index lines = ceil_div(inner, kCacheLine);
    const Index parts = std::min(lines, ceil_div(threads.count, outer));
    threads.for_ranges(outer * parts, length * inner / parts, [&](Range own) {
      for (Index item = own.begin; item < own.end; ++item) {
        work(item / parts, part_of(lines, parts, item % parts).times(kCacheLine, inner));
      }
    });
  }

  // Calls `body(tap, offset)` for the taps of a window that are not on padding.
  template <class Body>
  INLINE void for_taps(Index window, Body body) const {
    for (Index tap = 0, cell = window * stride - before; tap < taps; ++tap, cell += dilation) {
      if (0 <= cell && cell < length) body(std::int32_t(tap), cell * inner);
    }
  }
};

struct Forward : Call {
  Array<float> xs = input("x"), ys = result("y");
  Array<std::uint8_t> all_winners = result("winners").like(ys);
  Pool shared{*this, xs, ys};
  void run() const;
};

void Forward::run() const {
  shared.for_slices(threads, [&](Index i, Range columns) {
    const Pool pool = shared;
    const float* x = xs + i * pool.length * pool.inner + columns.begin;
    float* y = ys + i * pool.windows * pool.inner + columns.begin;
    auto* winners = all_winners + i * pool.windows * pool.inner + columns.begin;
    for (Index window = 0; window < pool.windows; ++window) {
      for_vectors(columns.size(), [&](Index at, auto lanes) {
        Vec best = splat(-kInfinity);
        Ints winner{};
        pool.for_taps(window, [&](std::int32_t tap, Index offset) {
          const Vec value = lanes.load(x + offset + at);
          const Ints stays = (best >= value) | (best != best);
          best = stays ? best : value;
          winner = stays ? winner : tap;
        });
        lanes.store(y + at, best);
        const Bytes bytes = __builtin_convertvector(winner, Bytes);
        std::memcpy(winners + at, &bytes, lanes.count);
      });
      y += pool.inner, winners += pool.inner;
    }
  });
}

struct Backward : Call {
  Array<float> dys = input("dy"), dxs = result("dx");
  Array<std::uint8_t> all_winners = input("winners").like(dys);
  Pool shared{*this, dxs, dys};
  void run() const;
};

void Backward::run() const {
  shared.for_slices(threads, [&](Index i, Range columns) {
    const Pool pool = shared;
    const float* dy = dys + i * pool.windows * pool.inner + columns.begin;
    auto* winners = all_winners + i * pool.windows * pool.inner + columns.begin;
    float* dx = dxs + i * pool.length * pool.inner + columns.begin;
    for (Index cell = 0; cell < pool.length; ++cell) {
      std::fill_n(dx + cell * pool.inner, columns.size(), 0.0f);
    }
    for (Index window = 0; window < pool.windows; ++window) {
      for_vectors(columns.size(), [&](Index at, auto lanes) {
        Ints winner{};
        for (Index lane = 0; lane < lanes.count; ++lane) winner[lane] = winners[at + lane];
        const Vec cotangent = lanes.load(dy + at);
        pool.for_taps(window, [&](std::int32_t tap, Index offset) {
          float* to = dx + offset + at;
          lanes.store(to, lanes.load(to) + (winner == tap ? cotangent : Vec{}));
        });
      });
      dy += pool.inner, winners += pool.inner;
    }
  });
}

const Register<Forward> kForward("window_max_fwd");
const Register<Backward> kBackward("window_max_bwd");

}  // namespace
}  // namespace burnjax
