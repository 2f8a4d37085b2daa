// What the convolutions share. Images have their channels last, and a weight is
// `[out, in / groups, *kernel]`.
//
//     conv:              x, weight  -> y
//     conv_input_grad:   dy, weight -> dx
//     conv_weight_grad:  x, dy      -> dweight
//
// The options are the groups, then a stride, a dilation and the padding before, for each dim.
#pragma once

#include <array>

#include "matmul.h"
#include "runtime.h"

namespace burnjax {

struct Axis {
  Index in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0;
};

struct ConvShape {
  Index batch, groups;
  Index in_channels, out_channels;  // Of one group.
  std::array<Axis, 3> axes;         // Depth, height and width.

  ConvShape(const Array& x, const Array& weight, const Array& y, const std::vector<Index>& options)
      : batch(x.dim(0)),
        groups(options[0]),
        in_channels(weight.dim(1)),
        out_channels(weight.dim(0) / groups) {
    for (Index dim = 1; dim < x.rank() - 1; ++dim) {
      const Index* window = &options[3 * dim - 2];
      axes[dim + 4 - x.rank()] = {x.dim(dim), y.dim(dim), weight.dim(dim + 1),
                                  window[0],  window[1],  window[2]};
    }
  }

  static ConvShape of_conv(const Call& call) {
    return {call.inputs[0], call.inputs[1], call.results[0], call.options};
  }
  static ConvShape of_input_grad(const Call& call) {
    return {call.results[0], call.inputs[1], call.inputs[0], call.options};
  }
  static ConvShape of_weight_grad(const Call& call) {
    return {call.inputs[0], call.results[0], call.inputs[1], call.options};
  }

  Index taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
};

// One group's weight, as a matrix for each tap. For the input's gradient, those are transposed.
struct Filter {
  const float* weight;
  Index taps, depth, columns;
  bool is_transposed;

  Filter(const ConvShape& shape, const float* weights, Index group, bool transposed)
      : weight(weights + group * shape.out_channels * shape.in_channels * shape.taps()),
        taps(shape.taps()),
        depth(transposed ? shape.out_channels : shape.in_channels),
        columns(transposed ? shape.in_channels : shape.out_channels),
        is_transposed(transposed) {}

  // Copies some rows of the panel that starts at `column`, those of tap `t` to `to + starts[t]`.
  void pack_panel(Range rows, Index column, const Index* starts, float* to) const;
};

}  // namespace burnjax
