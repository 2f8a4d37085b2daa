// What the convolutions share. Images have their channels last, and a weight is
// `[out, in / groups, *kernel]`.
//
//     conv:        x, weight      -> y
//     conv_grads:  x, weight, dy  -> dx, dweight
//
// A gradient that is not wanted is empty, and then the input that only it needs may be too.
//
// The options are the groups, then a stride, a dilation and the padding before, for each dim.
#pragma once

#include <array>

#include "product.h"
#include "runtime.h"

namespace burnjax {

struct Axis {
  Index in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0;
};

// A convolution. In its gradients, `y` stands for the cotangent.
struct Conv {
  const Threads& threads;
  const Array &x, &weight, &y;
  Index batch, groups;
  Index in_channels, out_channels;  // Of one group.
  std::array<Axis, 3> axes;         // Depth, height and width.

  Conv(const Call& call, const Array& x, const Array& weight, const Array& y)
      : threads(call.threads),
        x(x),
        weight(weight),
        y(y),
        batch(x.dim(0)),
        groups(call.options[0]),
        in_channels(weight.dim(1)),
        out_channels(weight.dim(0) / groups) {
    for (Index dim = 1; dim < x.rank() - 1; ++dim) {
      const Index* window = &call.options[3 * dim - 2];
      axes[dim + 4 - x.rank()] = {x.dim(dim), y.dim(dim), weight.dim(dim + 1),
                                  window[0],  window[1],  window[2]};
    }
  }

  Index taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
};

// Each writes one of `y`, `x` and `weight`, from the other two.
struct ConvAlgorithm {
  void (*output)(const Conv&);
  void (*input_grad)(const Conv&);
  void (*weight_grad)(const Conv&);

  void forward(const Call& call) const {
    output({call, call.inputs[0], call.inputs[1], call.results[0]});
  }
  void backward(const Call& call) const {
    const Array &dy = call.inputs[2], &dx = call.results[0], &dweight = call.results[1];
    if (dweight.size()) weight_grad({call, call.inputs[0], dweight, dy});
    if (dx.size()) input_grad({call, dx, call.inputs[1], dy});
  }
};

extern const ConvAlgorithm kDirect;

// One group's weight, as a matrix for each tap. For the input's gradient, those are transposed.
struct Filter {
  const float* weight;
  Index taps, depth, columns;
  bool is_transposed;

  Filter(const Conv& conv, Index group, bool transposed)
      : weight(conv.weight.floats() + group * conv.out_channels * conv.in_channels * conv.taps()),
        taps(conv.taps()),
        depth(transposed ? conv.out_channels : conv.in_channels),
        columns(transposed ? conv.in_channels : conv.out_channels),
        is_transposed(transposed) {}

  // Copies some rows of the panel that starts at `column`, those of tap `t` to `to + starts[t]`.
  void pack_panel(Range rows, Index column, const Index* starts, float* to) const;
};

}  // namespace burnjax
