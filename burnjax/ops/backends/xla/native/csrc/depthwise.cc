// Depthwise convolution in one or two dims, with one output channel for each input channel.
#include "conv.h"

namespace burnjax {
namespace {

constexpr Index kPadding = -1;

// A tap that reaches a position along an axis, and where it reads.
struct Link {
  Index tap, source;
};

// The links of each position.
class Links {
 public:
  struct Span {
    const Link *first, *last;
    const Link* begin() const { return first; }
    const Link* end() const { return last; }
  };

  Links(const Axis& axis, bool is_backward) : starts_((is_backward ? axis.in : axis.out) + 1) {
    links_.reserve(size() * axis.kernel);
    for (Index at = 0; at < size(); ++at) {
      for (Index tap = 0; tap < axis.kernel; ++tap) {
        const Index shift = tap * axis.dilation - axis.before;
        if (!is_backward) {
          const Index in = at * axis.stride + shift;
          links_.push_back({tap, 0 <= in && in < axis.in ? in : kPadding});
        } else if (const Index out = (at - shift) / axis.stride;
                   out * axis.stride == at - shift && 0 <= out && out < axis.out) {
          links_.push_back({tap, out});
        }
      }
      starts_[at + 1] = links_.size();
    }
  }

  Index size() const { return starts_.size() - 1; }
  Span operator[](Index at) const {
    return {links_.data() + starts_[at], links_.data() + starts_[at + 1]};
  }

 private:
  std::vector<Index> starts_;
  std::vector<Link> links_;
};

template <class Float>
void convolve(const Conv& conv, bool is_backward) {
  const FloatArray &source = is_backward ? conv.y : conv.x, &result = is_backward ? conv.x : conv.y;
  const Links down(conv.axes[1], is_backward), across(conv.axes[2], is_backward);
  const Index channels = conv.groups, stride = padded_stride(channels), taps = conv.taps();
  const Index height = down.size(), width = across.size(), kernel_width = conv.axes[2].kernel;
  const Index image_size = source.size / conv.batch, source_width = source.dim(-2);
  const Float* x = source.at().as<Float>();
  const std::vector<Float> zeros(channels);
  const Buffer weights(taps * stride);
  transpose(conv.weight.at().as<Float>(), taps, channels, taps, weights, stride);

  conv.threads.for_ranges(conv.batch * height, 2 * width * channels, [&](Range rows) {
    struct Term {
      const Float* x;
      const float* weight;
    };
    std::vector<Term> terms(taps);
    Float* y = result.at().as<Float>() + rows.begin * width * channels;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Float* image = x + row / height * image_size;
      const Links::Span row_links = down[row % height];
      for (Index column = 0; column < width; ++column, y += channels) {
        Term* end = terms.data();
        for (Link i : row_links) {
          for (Link j : across[column]) {
            const bool is_padding = i.source == kPadding || j.source == kPadding;
            *end++ = {
                is_padding ? zeros.data() : image + (i.source * source_width + j.source) * channels,
                weights + (i.tap * kernel_width + j.tap) * stride};
          }
        }
        for_vector_runs(channels, [&](Index c, auto lanes, auto count) {
          Vec sums[count] = {};
          for (const Term* term = terms.data(); term < end; ++term) {
            for (Index v = 0; v < count; ++v) {
              const Index at = c + v * kLanes;
              sums[v] += lanes.load(term->x + at) * lanes.load(term->weight + at);
            }
          }
          for (Index v = 0; v < count; ++v) lanes.store(y + c + v * kLanes, sums[v]);
        });
      }
    }
  });
}

template <class Float>
void weight_grad(const Conv& conv) {
  constexpr Index kPixelBlock = 16;  // Their cotangents stay in the cache for all taps.
  const Axis &height = conv.axes[1], &width = conv.axes[2];
  const Links down(height, false), across(width, false);
  const Index channels = conv.groups, stride = padded_stride(channels), taps = conv.taps();
  const Index pixels = conv.batch * height.out * width.out;
  const Index parts = parts_for(pixels * channels, std::clamp<Index>(pixels / 64, 1, 16));
  const Float *x = conv.x.at().as<Float>(), *dy = conv.y.at().as<Float>();
  const std::vector<Float> zeros(channels);
  const Buffer totals(parts * taps * stride);

  conv.threads.for_each(parts, [&](Index part) {
    float* total = totals + part * taps * stride;
    std::fill_n(total, taps * stride, 0.0f);
    const Scratch memory(2 * taps * kPixelBlock);
    const Float** sources = memory.as<const Float*>();
    const Range own = part_of(pixels, parts, part);
    Index column = own.begin % width.out, row = own.begin / width.out % height.out;
    Index top =
        own.begin / width.out / height.out * height.in;  // Of the image, in the batch's rows.
    for (Index first = own.begin; first < own.end; first += kPixelBlock) {
      const Index size = std::min(kPixelBlock, own.end - first);
      for (Index pixel = 0; pixel < size; ++pixel) {
        for (Link i : down[row]) {
          for (Link j : across[column]) {
            const bool is_padding = i.source == kPadding || j.source == kPadding;
            sources[(i.tap * width.kernel + j.tap) * kPixelBlock + pixel] =
                is_padding ? zeros.data() : x + ((top + i.source) * width.in + j.source) * channels;
          }
        }
        if (++column == width.out) column = 0, ++row;
        if (row == height.out) row = 0, top += height.in;
      }
      for_vector_runs(channels, [&](Index c, auto lanes, auto count) {
        for (Index tap = 0; tap < taps; ++tap) {
          Vec sums[count] = {};
          for (Index pixel = 0; pixel < size; ++pixel) {
            const Float* from = sources[tap * kPixelBlock + pixel] + c;
            const Float* cotangent = dy + (first + pixel) * channels + c;
            for (Index v = 0; v < count; ++v) {
              sums[v] += lanes.load(from + v * kLanes) * lanes.load(cotangent + v * kLanes);
            }
          }
          float* to = total + tap * stride + c;
          for (Index v = 0; v < count; ++v) {
            store(to + v * kLanes, load(to + v * kLanes) + sums[v]);
          }
        }
      });
    }
  });
  for (Index part = 1; part < parts; ++part) {
    add_to(totals, totals + part * taps * stride, taps * stride);
  }
  write_rows(channels, taps, conv.weight.at(), taps, nullptr, [&](Product to) {
    transpose(totals.get(), stride, taps, channels, to.data, to.row_stride);
  });
}

void output(const Conv& conv) {
  (conv.x.is_bfloat16() ? convolve<Bfloat16> : convolve<float>)(conv, false);
}

void input_grad(const Conv& conv) {
  (conv.x.is_bfloat16() ? convolve<Bfloat16> : convolve<float>)(conv, true);
}

void weight_grad(const Conv& conv) {
  (conv.x.is_bfloat16() ? weight_grad<Bfloat16> : weight_grad<float>)(conv);
}

void check(const Conv& conv) {
  require(conv.x.rank <= 4, "`x` to have 1 or 2 spatial dims");
  conv.weight.with_dim(0, conv.groups).with_dim(1, 1);
}

constexpr ConvAlgorithm kDepthwise{check, output, input_grad, weight_grad};
const Register<ConvForward<kDepthwise>> kForward("depthwise");
const Register<ConvBackward<kDepthwise>> kBackward("depthwise_grads");

}  // namespace
}  // namespace burnjax
