// Kernels for a few rows at a time, which read each weight or key once, where it lies.
#include <cmath>

#include "attention.h"
#include "gemv.h"

namespace burnjax {
namespace {

template <class Weights>
void multiply_rows(const Threads& threads, const Array<float>& input, const Weights& weights,
                   const Array<float>& result) {
  const Index rows = input.dim(0), depth = input.dim(1), columns = result.dim(1);
  const float* x = input;
  float* y = result;
  const Index parts = parts_for(rows * depth * columns / 4, std::min(columns, 4 * threads.count));
  threads.for_each(parts, [&](Index part) {
    gemv(x, rows, depth, weights, part_of(columns, parts, part), y, columns);
  });
}

// x @ weight.T
struct Gemv : Call {
  Array<float> x = input("x").of_rank(2), weight = input("weight").shaped({kAny, x.dim(1)});
  Array<float> y = result("y").shaped({x.dim(0), weight.dim(0)});

  void run() const { multiply_rows(threads, x, Floats{weight, x.dim(1)}, y); }
};

// Likewise, where each row of the weight is blocks of bytes, with a scale for each block.
template <int kBits, class Byte>
struct QuantizedGemv : Call {
  Array<float> x = input("x");
  Array<Byte> weight = input("weight").of_rank(3);
  Index columns = weight.dim(0), blocks = weight.dim(1), bytes = weight.dim(2);
  Array<float> scales = input("scales").sized(columns * blocks);
  Array<float> y = result("y").shaped({x.dim(0), columns});

  void run() const {
    x.shaped({kAny, blocks * bytes * 8 / kBits});
    require(bytes % kLanes == 0, "the blocks of `weight` to be whole vectors");
    const auto* data = static_cast<const std::int8_t*>(weight.data);
    multiply_rows(threads, x, Quantized<kBits>{data, scales, blocks, bytes}, y);
  }
};

// The unused end of a KV cache is never read.
struct AttentionDecode : AttentionInputs {
  Array<float> ys = result("y").sized(rows * value_width);
  Array<float> row_max = result("row_max").sized(rows), row_sum = result("row_sum").sized(rows);
  void run() const;
};

void AttentionDecode::run() const {
  check_groups();
  // `seen` holds the keys that any query of the head sees.
  auto attend = [&](Index head, Index step, Range seen) {
    const Index row = head * queries + step;
    const float *own = query + row * width, *own_keys = key(head / group_size());
    const float* own_values = value(head / group_size());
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
        const float* from = own_values + k * value_width + at;
        UNROLL for (int j = 0; j < kCount; ++j) {
          sums[j] += weights[k] * lanes.load(from + j * kLanes);
        }
      }
      UNROLL for (int j = 0; j < kCount; ++j) lanes.store(y + at + j * kLanes, sums[j] / total);
    });
    row_max[row] = largest;
    row_sum[row] = total;
  };
  // The heads that share a key head stay on one thread, whose cache then holds their keys.
  threads.for_ranges(batch * key_heads, group_size() * queries * keys * width / 4, [&](Range own) {
    for (Index head = own.begin * group_size(); head < own.end * group_size(); ++head) {
      const Range seen = keys_of(head);
      for (Index step = 0; step < queries; ++step) attend(head, step, seen);
    }
  });
}

const Register<Gemv> kGemv("gemv");
const Register<QuantizedGemv<8, std::int8_t>> kGemv8("gemv_8bit");
const Register<QuantizedGemv<4, std::uint8_t>> kGemv4("gemv_4bit");
const Register<AttentionDecode> kAttentionDecode("attention_decode");

}  // namespace
}  // namespace burnjax
