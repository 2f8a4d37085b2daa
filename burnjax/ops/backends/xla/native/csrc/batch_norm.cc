// BatchNorm of `[batch, ..., channels]`. XLA applies the statistics, since it can fuse that with
// the activation that follows.
#include "kernel.h"

namespace burnjax {
namespace {

constexpr Index kMaxRun = 64;  // So many rows are summed in float, and the runs in double.
constexpr Index kMaxParts = 16;

// The input as a matrix of channels, with a flag for each item of the batch that is not padding.
struct Rows {
  Index count, channels, per_item;
  const bool* is_real_item;

  Rows(const Argument& x, const bool* is_real)
      : count(x.size / x.dim(-1)),
        channels(x.dim(-1)),
        per_item(is_real ? count / x.dim(0) : count),
        is_real_item(is_real) {
    require(!is_real || x.rank > 1, "`x` to have a batch dim");
  }

  // Calls `body(run, is_real)` for short runs of rows that are all real or all padding.
  template <class Body>
  void for_runs(Range rows, Body body) const {
    for (Index begin = rows.begin, end; begin < rows.end; begin = end) {
      end = std::min(rows.end, begin + kMaxRun);
      const Index item = begin / per_item;
      for (Index next = item + 1; is_real_item && next * per_item < end; ++next) {
        if (is_real_item[next] != is_real_item[item]) end = next * per_item;
      }
      body(Range{begin, end}, !is_real_item || is_real_item[item]);
    }
  }

  double real_count() const {
    if (!is_real_item) return count;
    return std::max<Index>(
        std::count(is_real_item, is_real_item + count / per_item, true) * per_item, 1);
  }

  Index first_real() const {
    if (!is_real_item) return 0;
    return (std::find(is_real_item, is_real_item + count / per_item, true) - is_real_item) *
           per_item % count;
  }
};

// `N` totals for each channel, in double.
template <std::size_t N>
class Totals {
 public:
  using Each = std::array<double*, N>;

  // Calls `add_run(run, is_real, totals)` for all rows.
  template <class AddRun>
  Totals(const Threads& threads, const Rows& rows, AddRun add_run)
      : parts_(parts_for(rows.count * rows.channels,
                         std::clamp<Index>(rows.count / kMaxRun, 1, kMaxParts))),
        stride_(round_up(rows.channels, kCacheLine)),
        memory_(2 * parts_ * N * stride_) {
    threads.for_each(parts_, [&](Index part) {
      const Each own = of(part);
      std::fill_n(own[0], N * stride_, 0.0);
      rows.for_runs(part_of(rows.count, parts_, part),
                    [&](Range run, bool is_real) { add_run(run, is_real, own); });
    });
    for (Index part = 1; part < parts_; ++part) {
      std::transform(of(0)[0], of(1)[0], of(part)[0], of(0)[0], std::plus<double>());
    }
  }

  Each sums() const { return of(0); }

 private:
  Each of(Index part) const {
    double* all = reinterpret_cast<double*>(static_cast<float*>(memory_));
    Each each;
    for (std::size_t n = 0; n < N; ++n) each[n] = all + (part * N + n) * stride_;
    return each;
  }

  const Index parts_, stride_;
  const Buffer memory_;
};

INLINE void accumulate(double* total, Vec x) {
  for (Index lane = 0; lane < kLanes; ++lane) total[lane] += x[lane];
}

INLINE Vec finite_or_zero(Vec x) { return abs(x) < kInfinity ? x : Vec{}; }

struct ChannelSum : Call {
  FloatArray x = input("x");
  Index channels = x.dim(-1);
  Array<float> sum = result("sum").sized(channels);

  void run() const {
    x.at().visit([&](auto* values) { run(values); });
  }
  template <class Float>
  void run(const Float* values) const;
};

template <class Float>
void ChannelSum::run(const Float* values) const {
  const Rows rows(x, nullptr);
  const Totals<1> totals(threads, rows, [=](Range run, bool, auto& to) {
    for_vector_runs(channels, [&](Index c, auto lanes, auto count) {
      Vec sums[count] = {};
      for (Index at = run.begin * channels + c; at < run.end * channels; at += channels) {
        for (Index v = 0; v < count; ++v) sums[v] += lanes.load(values + at + v * kLanes);
      }
      for (Index v = 0; v < count; ++v) accumulate(to[0] + c + v * kLanes, sums[v]);
    });
  });
  std::copy_n(totals.sums()[0], channels, &sum[0]);
}

// It reads `x` once. Each run is measured from its own first row, so a large mean costs no digits.
struct Stats : Call {
  FloatArray x = input("x");
  Array<bool> is_real_item = input("is_real", kOptional).sized(x.dim(0));
  Index channels = x.dim(-1);
  Array<float> means = result("mean").sized(channels);
  Array<float> roundings = result("rounding").sized(channels);  // What float32 took from the mean.
  Array<float> variances = result("variance").sized(channels);

  void run() const {
    x.at().visit([&](auto* values) { run(values); });
  }
  template <class Float>
  void run(const Float* values) const;
};

template <class Float>
void Stats::run(const Float* values) const {
  const Rows rows(x, is_real_item);
  const Buffer origin(round_up(channels, kLanes));
  for_vectors(channels, [&](Index c, auto lanes) {
    store(origin + c, finite_or_zero(lanes.load(values + rows.first_real() * channels + c)));
  });

  const Totals<2> totals(threads, rows, [&](Range run, bool is_real, auto& to) {
    if (!is_real) return;
    for_vector_runs(channels, [&](Index c, auto lanes, auto count) {
      const Float* row = values + run.begin * channels + c;
      Vec first[count], sums[count] = {}, squares[count] = {};
      for (Index v = 0; v < count; ++v) {
        first[v] = finite_or_zero(lanes.load(row + v * kLanes));
      }
      for (Index i = 0; i < run.size(); ++i, row += channels) {
        for (Index v = 0; v < count; ++v) {
          const Vec distance = lanes.load(row + v * kLanes) - first[v];
          sums[v] += distance;
          squares[v] += distance * distance;
        }
      }
      for (Index v = 0; v < count; ++v) {
        double *sum = &to[0][c + v * kLanes], *square = &to[1][c + v * kLanes];
        const Vec shift = first[v] - load(origin + c + v * kLanes);
        accumulate(sum, sums[v] + float(run.size()) * shift);
        for (Index lane = 0; lane < kLanes; ++lane) {
          const double by = shift[lane];
          square[lane] += squares[v][lane] + by * (2 * sums[v][lane] + run.size() * by);
        }
      }
    });
  });

  const double count = rows.real_count();
  const auto [sums, squares] = totals.sums();
  const bool has_rows = !rows.is_real_item || rows.is_real_item[rows.first_real() / rows.per_item];
  for (Index c = 0; c < channels; ++c) {
    const double shift = sums[c] / count, mean = has_rows ? origin[c] + shift : 0;
    const double variance = squares[c] / count - shift * shift;
    means[c] = mean;
    roundings[c] = mean - float(mean);
    variances[c] = variance < 0 ? 0 : variance;
  }
}

struct Backward : Call {
  FloatArray x = input("x");
  Array<bool> is_real_item = input("is_real", kOptional).sized(x.dim(0));
  Index channels = x.dim(-1);
  Array<float> gamma = input("gamma").sized(channels), mean = input("mean").sized(channels);
  Array<float> inverse_std = input("inverse_std").sized(channels);
  FloatArray dys = input("dy").like(x).of_dtype(x.dtype);
  Array<float> dmean = input("dmean").sized(channels),
               dvariance = input("dvariance").sized(channels);
  FloatArray dxs = result("dx", kOptional).like(x).of_dtype(x.dtype);
  Array<float> dgamma = result("dgamma").sized(channels);
  Array<float> dbeta = result("dbeta").sized(channels), depsilon = result("depsilon").sized(1);

  void run() const {
    x.at().visit([&](auto* values) { run(values); });
  }
  template <class Float>
  void run(const Float* values) const;
};

template <class Float>
void Backward::run(const Float* values) const {
  const Rows rows(x, is_real_item);
  const Float* dy = dys.at().as<Float>();
  Float* dx = dxs.at().as<Float>();
  auto add_run = [=](Range run, bool is_real, auto& to) {
    for_vectors(channels, [&](Index c, auto lanes) {
      const Vec center = lanes.load(mean + c);
      Vec cotangents{}, products{}, distances{};
      for (Index at = run.begin * channels + c; at < run.end * channels; at += channels) {
        const Vec cotangent = lanes.load(dy + at), distance = lanes.load(values + at) - center;
        cotangents += cotangent;
        products += cotangent * distance;
        distances += distance;
      }
      accumulate(&to[0][c], cotangents);
      accumulate(&to[1][c], products);
      if (is_real) accumulate(&to[2][c], distances);
    });
  };
  const Totals<3> totals(threads, rows, add_run);
  const auto [cotangents, products, distances] = totals.sums();

  // A real row also acts through the mean and the variance.
  const Buffer scale(channels), constant(channels), slope(channels);
  const double count = rows.real_count();
  double spreads = 0;
  for (Index c = 0; c < channels; ++c) {
    const double rounding = distances[c] / count;  // Of the mean.
    const double by_gamma = (products[c] - rounding * cotangents[c]) * inverse_std[c];
    scale[c] = gamma[c] * inverse_std[c];
    const double by_spread = -0.5 * by_gamma * scale[c] * inverse_std[c];
    slope[c] = 2 * (dvariance[c] + by_spread) / count;
    constant[c] = (dmean[c] - cotangents[c] * scale[c]) / count - rounding * slope[c];
    dgamma[c] = by_gamma;
    dbeta[c] = cotangents[c];
    spreads += by_spread;
  }
  *depsilon = spreads;
  if (!dx) return;

  threads.for_ranges(rows.count, channels, [&](Range own) {
    const float *scales = scale, *constants = constant, *slopes = slope;
    rows.for_runs(own, [=](Range run, bool is_real) {
      for (Index at = run.begin * channels; at < run.end * channels; at += channels) {
        for_vectors(channels, [&](Index c, auto lanes) {
          const Vec distance = lanes.load(values + at + c) - lanes.load(mean + c);
          const Vec indirect = distance * lanes.load(slopes + c) + lanes.load(constants + c);
          const Vec direct = lanes.load(dy + at + c) * lanes.load(scales + c);
          lanes.store(dx + at + c, is_real ? direct + indirect : direct);
        });
      }
    });
  });
}

const Register<ChannelSum> kChannelSum("channel_sum");
const Register<Stats> kStats("batch_norm_stats");
const Register<Backward> kBackward("batch_norm_bwd");

}  // namespace
}  // namespace burnjax
