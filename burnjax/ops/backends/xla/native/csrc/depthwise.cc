// Depthwise convolution in one or two dims, with one output channel for each input channel.
#include "conv.h"

namespace burnjax {
namespace {

constexpr Index kPadding = -1;

// For each position along an axis, the taps that reach it and where each reads.
struct Link {
  Index tap, source;
};
using Links = std::vector<std::vector<Link>>;

Links forward_links(const Axis& axis) {
  Links links(axis.out);
  for (Index out = 0; out < axis.out; ++out) {
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Index in = out * axis.stride + tap * axis.dilation - axis.before;
      links[out].push_back({tap, 0 <= in && in < axis.in ? in : kPadding});
    }
  }
  return links;
}

Links backward_links(const Axis& axis) {
  const Links forward = forward_links(axis);
  Links links(axis.in);
  for (Index out = 0; out < axis.out; ++out) {
    for (Link link : forward[out]) {
      if (link.source != kPadding) links[link.source].push_back({link.tap, out});
    }
  }
  return links;
}

void convolve(const Conv& conv, const Array& source, const Array& result, const Links& down, const Links& across) {
  const Index channels = conv.groups, stride = padded_stride(channels), taps = conv.taps();
  const Index height = down.size(), width = across.size(), kernel_width = conv.axes[2].kernel;
  const Index image_size = source.size() / conv.batch, source_width = source.dim(-2);
  const std::vector<float> zeros(channels);
  const Buffer weights(taps * stride);
  transpose(conv.weight.floats(), taps, channels, taps, weights, stride);

  conv.threads.for_ranges(conv.batch * height, 2 * width * channels, [&](Range rows) {
    struct Term {
      const float *x, *weight;
    };
    std::vector<Term> terms(taps);
    float* y = result.floats() + rows.begin * width * channels;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* image = source.floats() + row / height * image_size;
      const std::vector<Link>& row_links = down[row % height];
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

void output(const Conv& conv) {
  convolve(conv, conv.x, conv.y, forward_links(conv.axes[1]), forward_links(conv.axes[2]));
}

void input_grad(const Conv& conv) {
  convolve(conv, conv.y, conv.x, backward_links(conv.axes[1]), backward_links(conv.axes[2]));
}

void weight_grad(const Conv& conv) {
  constexpr Index kPixelBlock = 32;  // Their cotangents stay in the cache for all taps.
  const Axis &height = conv.axes[1], &width = conv.axes[2];
  const Links down = forward_links(height), across = forward_links(width);
  const Index channels = conv.groups, stride = padded_stride(channels), taps = conv.taps();
  const Index pixels = conv.batch * height.out * width.out;
  const Index parts = parts_for(pixels * channels, std::clamp<Index>(pixels / 64, 1, 32));
  const float *x = conv.x.floats(), *dy = conv.y.floats();
  const std::vector<float> zeros(channels);
  const Buffer totals(parts * taps * stride);

  conv.threads.for_each(parts, [&](Index part) {
    float* total = totals + part * taps * stride;
    std::fill_n(total, taps * stride, 0.0f);
    std::vector<const float*> sources(taps * kPixelBlock);
    const Range own = part_of(pixels, parts, part);
    for (Index first = own.begin; first < own.end; first += kPixelBlock) {
      const Index size = std::min(kPixelBlock, own.end - first);
      for (Index pixel = 0; pixel < size; ++pixel) {
        const Index row = (first + pixel) / width.out, top = row / height.out * height.in;
        const std::vector<Link>& column_links = across[(first + pixel) % width.out];
        for (Link i : down[row % height.out]) {
          for (Link j : column_links) {
            const bool is_padding = i.source == kPadding || j.source == kPadding;
            sources[(i.tap * width.kernel + j.tap) * kPixelBlock + pixel] =
                is_padding ? zeros.data() : x + ((top + i.source) * width.in + j.source) * channels;
          }
        }
      }
      for_vector_runs(channels, [&](Index c, auto lanes, auto count) {
        for (Index tap = 0; tap < taps; ++tap) {
          Vec sums[count] = {};
          for (Index pixel = 0; pixel < size; ++pixel) {
            const float* from = sources[tap * kPixelBlock + pixel] + c;
            const float* cotangent = dy + (first + pixel) * channels + c;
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
  transpose(totals, stride, taps, channels, conv.weight.floats(), taps);
}

constexpr ConvAlgorithm kDepthwise{output, input_grad, weight_grad};

}  // namespace

void depthwise(const Call& call) { kDepthwise.forward(call); }
void depthwise_grads(const Call& call) { kDepthwise.backward(call); }

}  // namespace burnjax
