// LayerNorm of the last dim. Without `centers`, it is RMSNorm.
#include <cmath>

#include "kernel.h"

namespace burnjax {
namespace {

// Sums `term(at, lanes)` over a row. GroupNorm's rows are long, so blocks are added in double.
template <class Term>
INLINE double sum_row(Index size, Term term) {
  constexpr Index kBlock = 1024;
  double total = 0;
  for (Index start = 0; start < size; start += kBlock) {
    Vec sums[4] = {};
    for_vector_runs(std::min(kBlock, size - start), [&](Index at, auto lanes, auto count) {
      for (Index v = 0; v < count; ++v) {
        sums[v] += lanes.keep(term(start + at + v * kLanes, lanes));
      }
    });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

struct Forward : Call {
  Array<float> xs = input("x");
  Index size = xs.dim(-1), count = xs.size / size;
  Array<float> gamma = input("gamma", kOptional).sized(size);
  Array<float> beta = input("beta", kOptional).sized(size), epsilon = input("epsilon").sized(1);
  Array<float> ys = result("y").like(xs), x_hats = result("x_hat", kOptional).like(xs);
  Array<float> inverse_stds = result("inverse_std").sized(count);
  bool centers = option("centers", 0, 1);
  void run() const;
};

void Forward::run() const {
  threads.for_ranges(count, size, [&](Range rows) {
    // As locals, these are tested once, outside the loops.
    const float *gamma = this->gamma, *beta = this->beta;
    float* const x_hats = this->x_hats;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* x = xs + row * size;
      // Measured from the first value, a large mean costs no digits.
      const float origin = centers ? x[0] : 0;
      auto shifted = [&](Index at, auto lanes) { return lanes.load(x + at) - origin; };
      const float mean = centers ? sum_row(size, shifted) / size : 0;
      const double squares = sum_row(size, [&](Index at, auto lanes) {
        const Vec distance = shifted(at, lanes) - mean;
        return distance * distance;
      });
      const float inverse_std = 1 / std::sqrt(squares / size + *epsilon);
      inverse_stds[row] = inverse_std;
      float* y = ys + row * size;
      for_vectors(size, [&](Index at, auto lanes) {
        Vec value = (shifted(at, lanes) - mean) * inverse_std;
        if (x_hats) lanes.store(x_hats + row * size + at, value);
        // Left to itself, the compiler fuses this in whole vectors, but not at the end of a row.
        if (gamma) value = rounded(value * lanes.load(gamma + at));
        lanes.store(y + at, beta ? value + lanes.load(beta + at) : value);
      });
    }
  });
}

struct Backward : Call {
  Array<float> x_hats = input("x_hat");
  Index size = x_hats.dim(-1), count = x_hats.size / size;
  Array<float> inverse_stds = input("inverse_std").sized(count);
  Array<float> gamma = input("gamma", kOptional).sized(size), dys = input("dy").like(x_hats);
  Array<float> dxs = result("dx").like(x_hats), dgamma = result("dgamma", kOptional).sized(size);
  Array<float> dbeta = result("dbeta", only_if(dgamma)).sized(size);
  Array<float> depsilon = result("depsilon").sized(1);
  bool centers = option("centers", 0, 1);
  void run() const;
};

void Backward::run() const {
  const Index stride = padded_stride(size);
  const bool has_sums = dgamma;
  const Index parts =
      parts_for(count * size, has_sums ? std::clamp<Index>(count / 16, 1, 32) : count);
  const Buffer sums(has_sums * parts * 2 * stride);
  std::vector<double> depsilons(parts);

  threads.for_each(parts, [&](Index part) {
    constexpr Index kRun = 64;  // Summing in runs keeps the digits of a sum over many rows.
    const float* gamma = this->gamma;
    const Scratch run_sums(has_sums * 2 * stride);
    float *const run = run_sums, *const total = sums + has_sums * part * 2 * stride;
    std::fill_n(run, has_sums * 2 * stride, 0.0f);
    std::fill_n(total, has_sums * 2 * stride, 0.0f);
    const Range rows = part_of(count, parts, part);
    double by_epsilon = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* x_hat = x_hats + row * size;
      const float* dy = dys + row * size;
      const float inverse_std = inverse_stds[row];
      auto dx_hat = [&](Index at, auto lanes) {
        return gamma ? lanes.load(dy + at) * lanes.load(gamma + at) : lanes.load(dy + at);
      };
      const float constant = centers ? sum_row(size, dx_hat) / size : 0;
      const double products = sum_row(
          size, [&](Index at, auto lanes) { return dx_hat(at, lanes) * lanes.load(x_hat + at); });
      const float slope = products / size;
      by_epsilon -= 0.5 * products * inverse_std * inverse_std;
      float* dx = dxs + row * size;
      for_vectors(size, [&](Index at, auto lanes) {
        const Vec value = lanes.load(x_hat + at), cotangent = lanes.load(dy + at);
        lanes.store(dx + at, (dx_hat(at, lanes) - constant - value * slope) * inverse_std);
        if (!has_sums) return;
        store(run + at, load(run + at) + cotangent * value);
        store(run + stride + at, load(run + stride + at) + cotangent);
      });
      if (has_sums && ((row + 1) % kRun == 0 || row + 1 == rows.end)) {
        add_to(total, run, 2 * stride);
        std::fill_n(run, 2 * stride, 0.0f);
      }
    }
    depsilons[part] = by_epsilon;
  });

  for (Index part = 1; part < parts; ++part) depsilons[0] += depsilons[part];
  *depsilon = depsilons[0];
  if (!has_sums) return;
  for (Index part = 1; part < parts; ++part) add_to(sums, sums + part * 2 * stride, 2 * stride);
  copy(sums, size, dgamma);
  copy(sums + stride, size, dbeta);
}

const Register<Forward> kForward("layer_norm_fwd");
const Register<Backward> kBackward("layer_norm_bwd");

}  // namespace
}  // namespace burnjax
