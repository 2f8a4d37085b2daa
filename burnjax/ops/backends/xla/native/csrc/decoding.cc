// Kernels for a few rows at a time, which read each weight or key once, where it lies.
#include <cmath>

#include "attention.h"
#include "few_rows.h"

namespace burnjax {
namespace {

// x @ weight.T
struct Gemv : Call {
  FloatArray x = input("x");
  Weight weight{*this, 2};
  Index rows = x.shaped({kAny, weight.width}).dim(0);
  FloatArray y = result("y").shaped({rows, weight.height});

  void run() const { multiply_few_rows(threads, x.at(), rows, weight, y.at()); }
};

// The unused end of a KV cache is never read.
struct AttentionDecode : AttentionInputs {
  Array<float> ys = result("y").sized(rows * value_width);
  Array<float> row_max = result("row_max").sized(rows), row_sum = result("row_sum").sized(rows);

  void run() const {
    all_keys.at().visit([&](auto* stored) { run(stored); });
  }
  template <class Float>
  void run(const Float*) const;
};

template <class Float>
void AttentionDecode::run(const Float*) const {
  check<Float>();
  // `seen` holds the keys that any query of the head sees.
  auto attend = [&](Index head, Index step, Range seen) {
    const Index row = head * queries + step;
    const float* own = query + row * width;
    const Float* own_keys = key<Float>(head / group_size());
    const Float* own_values = value<Float>(head / group_size());
    const Range visible = keys_of(head, step);
    const Mask hidden = mask_of(head, step);
    const Scratch weights(keys);
    float largest = -kInfinity;
    for (Index k = seen.begin; k < seen.end; ++k) {
      Vec products{};
      for_vectors(width, [&](Index at, auto lanes) {
        products += lanes.load(own + at) * lanes.load(own_keys + k * width + at);
      });
      const bool is_hidden = k < visible.begin || k >= visible.end || (mask && hidden.hides(0, k));
      weights[k] = is_hidden ? -kInfinity : sum_lanes(products);
      if (weights[k] > largest || std::isnan(weights[k])) largest = weights[k];
    }
    if (largest == -kInfinity) largest = 0;
    Vec totals{};
    for_vectors(seen.size(), [&](Index at, auto lanes) {
      const Vec weight = lanes.keep(exp(lanes.load(weights + seen.begin + at) - largest));
      lanes.store(weights + seen.begin + at, weight);
      totals += weight;
    });
    const float total = sum_lanes(totals) == 0 ? 1 : sum_lanes(totals);
    float* y = ys + row * value_width;
    for_vector_runs(value_width, [&](Index at, auto lanes, auto count) {
      constexpr int kCount = decltype(count)::value;
      Vec sums[kCount] = {};
      for (Index k = seen.begin; k < seen.end; ++k) {
        const Float* from = own_values + k * value_width + at;
        UNROLL for (int j = 0; j < kCount; ++j) {
          sums[j] += weights[k] * lanes.load(from + j * kLanes);
        }
      }
      UNROLL for (int j = 0; j < kCount; ++j) lanes.store(y + at + j * kLanes, sums[j] / total);
    });
    row_max[row] = largest;
    row_sum[row] = total;
  };
  // If that leaves enough parts, the heads that share keys stay on the thread that has read those.
  const Index together = batch * key_heads >= threads.count ? group_size() : 1;
  threads.for_ranges(batch * heads / together, together * queries * keys * width / 4,
                     [&](Range own) {
                       for (Index head = own.begin * together; head < own.end * together; ++head) {
                         const Range seen = keys_of(head);
                         for (Index step = 0; step < queries; ++step) attend(head, step, seen);
                       }
                     });
}

const Register<Gemv> kGemv("gemv");
const Register<AttentionDecode> kAttentionDecode("attention_decode");

}  // namespace
}  // namespace burnjax
