// The short convolution of linear attention, with its SiLU.
#include "kernel.h"

namespace burnjax {
namespace {

struct ShortConv : Call {
  Array<float> xs = input("x").of_rank(3);
  Index batch = xs.dim(0), steps = xs.dim(1), channels = xs.dim(2);
  Index size = option("size", 1);
  Array<float> weight = input("weight").shaped({size, channels});
  Array<std::int32_t> positions = input("positions", kOptional).shaped({batch, steps});

  // How many steps this one sees, itself included.
  Index reach(Index step) const {
    const Index before = std::min(size - 1, step % steps);
    return 1 + (positions ? std::clamp<Index>(positions[step], 0, before) : before);
  }
};

// `x` and `last` point at the step and at the weight's last row.
template <class Lanes>
INLINE Vec convolved(const float* x, const float* last, Index reach, Index channels, Lanes lanes) {
  Vec z{};
  for (Index back = 0; back < reach * channels; back += channels) {
    z += lanes.load(last - back) * lanes.load(x - back);
  }
  return z;
}

struct Forward : ShortConv {
  Array<float> ys = result("y").like(xs);
  void run() const;
};

void Forward::run() const {
  threads.for_ranges(batch * steps, channels, [&](Range range) {
    const Index channels = this->channels;
    const float* last = weight + (size - 1) * channels;
    for (Index step = range.begin; step < range.end; ++step) {
      const Index seen = reach(step);
      const float* x = xs + step * channels;
      float* y = ys + step * channels;
      for_vectors(channels, [&](Index at, auto lanes) {
        const Vec z = convolved(x + at, last + at, seen, channels, lanes);
        lanes.store(y + at, z * sigmoid(z));
      });
    }
  });
}

struct Backward : ShortConv {
  Array<float> dys = input("dy").like(xs);
  Array<float> dxs = result("dx").like(xs), dweight = result("dweight").like(weight);
  void run() const;
};

void Backward::run() const {
  constexpr Index kBlock = 512, kRun = 64;  // Summing in runs keeps the digits of a long sum.
  const Index blocks = ceil_div(channels, kBlock);
  const Zeros sums(batch * weight.size);

  threads.for_each(batch * blocks, [&](Index task) {
    const Index channels = this->channels, row = task / blocks;
    const Range block = block_of(channels, kBlock, task % blocks);
    const Index width = block.size(), last_row = (size - 1) * channels + block.begin;
    const float* last = weight + last_row;
    const Scratch scratch((size + 1) * kBlock);
    float *const dz = scratch, *const run = dz + kBlock;
    std::fill_n(run, size * kBlock, 0.0f);
    for (Index t = 0; t < steps; ++t) {
      const Index step = row * steps + t, seen = reach(step), start = step * channels + block.begin;
      const float *x = xs + start, *dy = dys + start;
      float* dx = dxs + start;
      for_vectors(width, [&](Index at, auto lanes) {
        const Vec z = convolved(x + at, last + at, seen, channels, lanes), s = sigmoid(z);
        store(dz + at, lanes.load(dy + at) * s * (1 + z * (1 - s)));
      });
      for (Index lag = 0, back = 0; lag < seen; ++lag, back += channels) {
        float* const sum = run + lag * kBlock;
        for_vectors(width, [&](Index at, auto lanes) {
          const Vec slope = load(dz + at), so_far = lag ? lanes.load(dx - back + at) : Vec{};
          lanes.store(dx - back + at, so_far + slope * lanes.load(last - back + at));
          store(sum + at, load(sum + at) + slope * lanes.load(x - back + at));
        });
      }
      if ((t + 1) % kRun && t + 1 < steps) continue;
      for (Index lag = 0; lag < size; ++lag) {
        add_to(sums + row * weight.size + last_row - lag * channels, run + lag * kBlock, width);
      }
      std::fill_n(run, size * kBlock, 0.0f);
    }
  });

  copy(sums, weight.size, dweight);
  for (Index row = 1; row < batch; ++row) add_to(dweight, sums + row * weight.size, weight.size);
}

const Register<Forward> kForward("short_conv_fwd");
const Register<Backward> kBackward("short_conv_bwd");

}  // namespace
}  // namespace burnjax
