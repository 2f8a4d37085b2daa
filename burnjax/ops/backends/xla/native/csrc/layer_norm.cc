// LayerNorm of the last dim. The one option says whether to center, and without that it is RMSNorm.
#include <cmath>

#include "runtime.h"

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

}  // namespace

// x, gamma, beta, epsilon -> y, x_hat, inverse_std
void layer_norm_fwd(const Call& call) {
  const Index size = call.inputs[0].dim(-1);
  const bool centers = call.options[0];
  call.threads.for_ranges(call.inputs[0].size() / size, size, [&](Range rows) {
    const float *gamma = call.inputs[1].floats(), *beta = call.inputs[2].floats();
    const float epsilon = *call.inputs[3].floats();
    float *const x_hats = call.results[1].floats(), *const inverse_stds = call.results[2].floats();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* x = call.inputs[0].floats() + row * size;
      // Measured from the first value, a large mean costs no digits.
      const float origin = centers ? x[0] : 0;
      auto shifted = [&](Index at, auto lanes) { return lanes.load(x + at) - origin; };
      const float mean = centers ? sum_row(size, shifted) / size : 0;
      const double squares = sum_row(size, [&](Index at, auto lanes) {
        const Vec distance = shifted(at, lanes) - mean;
        return distance * distance;
      });
      const float inverse_std = 1 / std::sqrt(squares / size + epsilon);
      inverse_stds[row] = inverse_std;
      float* y = call.results[0].floats() + row * size;
      for_vectors(size, [&](Index at, auto lanes) {
        Vec value = (shifted(at, lanes) - mean) * inverse_std;
        if (x_hats) lanes.store(x_hats + row * size + at, value);
        if (gamma) value *= lanes.load(gamma + at);
        lanes.store(y + at, beta ? value + lanes.load(beta + at) : value);
      });
    }
  });
}

// x_hat, inverse_std, gamma, dy -> dx, dgamma, dbeta, depsilon
void layer_norm_bwd(const Call& call) {
  const Index size = call.inputs[0].dim(-1), count = call.inputs[1].size();
  const Index stride = padded_stride(size);
  const bool centers = call.options[0], has_sums = call.results[1].size();
  const Index parts =
      parts_for(count * size, has_sums ? std::clamp<Index>(count / 16, 1, 32) : count);
  const Buffer sums(has_sums * parts * 2 * stride);
  std::vector<double> depsilons(parts);

  call.threads.for_each(parts, [&](Index part) {
    constexpr Index kRun = 64;  // Summing in runs keeps the digits of a sum over many rows.
    const float* gamma = call.inputs[2].floats();
    const Scratch run_sums(has_sums * 2 * stride);
    float *const dgamma = run_sums, *const total = sums + has_sums * part * 2 * stride;
    std::fill_n(dgamma, has_sums * 2 * stride, 0.0f);
    std::fill_n(total, has_sums * 2 * stride, 0.0f);
    const Range rows = part_of(count, parts, part);
    double depsilon = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* x_hat = call.inputs[0].floats() + row * size;
      const float* dy = call.inputs[3].floats() + row * size;
      const float inverse_std = call.inputs[1].floats()[row];
      auto dx_hat = [&](Index at, auto lanes) {
        return gamma ? lanes.load(dy + at) * lanes.load(gamma + at) : lanes.load(dy + at);
      };
      const float constant = centers ? sum_row(size, dx_hat) / size : 0;
      const double products = sum_row(
          size, [&](Index at, auto lanes) { return dx_hat(at, lanes) * lanes.load(x_hat + at); });
      const float slope = products / size;
      depsilon -= 0.5 * products * inverse_std * inverse_std;
      float* dx = call.results[0].floats() + row * size;
      for_vectors(size, [&](Index at, auto lanes) {
        const Vec value = lanes.load(x_hat + at), cotangent = lanes.load(dy + at);
        lanes.store(dx + at, (dx_hat(at, lanes) - constant - value * slope) * inverse_std);
        if (!has_sums) return;
        store(dgamma + at, load(dgamma + at) + cotangent * value);
        store(dgamma + stride + at, load(dgamma + stride + at) + cotangent);
      });
      if (has_sums && ((row + 1) % kRun == 0 || row + 1 == rows.end)) {
        add_to(total, dgamma, 2 * stride);
        std::fill_n(dgamma, 2 * stride, 0.0f);
      }
    }
    depsilons[part] = depsilon;
  });

  for (Index part = 1; part < parts; ++part) depsilons[0] += depsilons[part];
  *call.results[3].floats() = depsilons[0];
  if (!has_sums) return;
  for (Index part = 1; part < parts; ++part) add_to(sums, sums + part * 2 * stride, 2 * stride);
  copy(sums, size, call.results[1].floats());
  copy(sums + stride, size, call.results[2].floats());
}

}  // namespace burnjax
