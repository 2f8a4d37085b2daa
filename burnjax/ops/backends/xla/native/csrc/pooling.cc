// Max pooling along one axis. A winner is the number of the tap that held a window's first maximum,
// or its first NaN. The options are the axis, the window's size, stride and dilation, and the
// padding before.
#include "runtime.h"

namespace burnjax {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

// The arrays as `[outer, along the axis, inner]`.
struct Pool {
  Index axis, taps, stride, dilation, before;
  Index length, windows, outer = 1, inner;

  Pool(const std::vector<Index>& options, const Array& x, const Array& y)
      : axis(options[0]),
        taps(options[1]),
        stride(options[2]),
        dilation(options[3]),
        before(options[4]),
        length(x.dim(axis)),
        windows(y.dim(axis)) {
    for (Index dim = 0; dim < axis; ++dim) outer *= x.dim(dim);
    inner = x.size() / outer / length;
  }

  // Calls `body(tap, offset)` for the taps of a window that are not on padding.
  template <class Body>
  INLINE void for_taps(Index window, Body body) const {
    for (Index tap = 0, cell = window * stride - before; tap < taps; ++tap, cell += dilation) {
      if (0 <= cell && cell < length) body(std::int32_t(tap), cell * inner);
    }
  }
};

}  // namespace

// x -> y, winners
void window_max_fwd(const Call& call) {
  const Pool shared(call.options, call.inputs[0], call.results[0]);
  call.threads.for_ranges(shared.outer, shared.length * shared.inner, [&](Range own) {
    const Pool pool = shared;
    const float* x = call.inputs[0].floats() + own.begin * pool.length * pool.inner;
    float* y = call.results[0].floats() + own.begin * pool.windows * pool.inner;
    auto* winners = call.results[1].as<std::uint8_t>() + own.begin * pool.windows * pool.inner;
    for (Index i = 0; i < own.size(); ++i, x += pool.length * pool.inner) {
      for (Index window = 0; window < pool.windows; ++window) {
        for_vectors(pool.inner, [&](Index at, auto lanes) {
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
    }
  });
}

// dy, winners -> dx
void window_max_bwd(const Call& call) {
  const Pool shared(call.options, call.results[0], call.inputs[0]);
  call.threads.for_ranges(shared.outer, shared.length * shared.inner, [&](Range own) {
    const Pool pool = shared;
    const float* dy = call.inputs[0].floats() + own.begin * pool.windows * pool.inner;
    auto* winners = call.inputs[1].as<std::uint8_t>() + own.begin * pool.windows * pool.inner;
    float* dx = call.results[0].floats() + own.begin * pool.length * pool.inner;
    for (Index i = 0; i < own.size(); ++i, dx += pool.length * pool.inner) {
      std::fill_n(dx, pool.length * pool.inner, 0.0f);
      for (Index window = 0; window < pool.windows; ++window) {
        for_vectors(pool.inner, [&](Index at, auto lanes) {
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
    }
  });
}

}  // namespace burnjax
