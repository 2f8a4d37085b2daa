// What the convolutions share. Images have their channels last, and a weight is
// `[out, in / groups, *kernel]`.
#pragma once

#include <array>

#include "kernel.h"
#include "product.h"

namespace burnjax {

struct Axis {
  Index in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0;
};

// A convolution. In its gradients, `y` stands for the cotangent.
struct Conv {
  const Threads& threads;
  FloatArray x, weight, y;  // Of one dtype.
  Index batch, groups;
  Index in_channels, out_channels;  // Of one group.
  std::array<Axis, 3> axes;         // Depth, height and width.

  // Takes the call's options, and checks the three shapes against them.
  Conv(const Call& call, const Argument& x, const Argument& weight, const Argument& y);

  Index taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
};

struct ConvAlgorithm {
  void (*check)(const Conv&);  // That the algorithm applies.
  // Each writes one of `y`, `x` and `weight`, from the other two.
  void (*output)(const Conv&);
  void (*input_grad)(const Conv&);
  void (*weight_grad)(const Conv&);
};

template <const ConvAlgorithm& kAlgorithm>
struct ConvForward : Call {
  FloatArray x = input("x"), weight = input("weight"), y = result("y");
  Conv conv{*this, x, weight, y};

  void run() const {
    kAlgorithm.check(conv);
    kAlgorithm.output(conv);
  }
};

template <const ConvAlgorithm& kAlgorithm>
struct ConvBackward : Call {
  FloatArray dx = result("dx", kOptional);
  FloatArray dweight = result("dweight", dx ? kOptional : kRequired);
  FloatArray x = input("x", only_if(dweight.data)), weight = input("weight", only_if(dx.data));
  FloatArray dy = input("dy");
  Conv shapes{*this, dx ? dx : x, dx ? weight : dweight, dy};

  void run() const {
    kAlgorithm.check(shapes);
    if (dweight) kAlgorithm.weight_grad(with(x, dweight));
    if (dx) kAlgorithm.input_grad(with(dx, weight));
  }

  Conv with(const Argument& images, const Argument& filters) const {
    Conv conv = shapes;
    conv.x = images.like(shapes.x).of_dtype(dy.dtype);
    conv.weight = filters.like(shapes.weight).of_dtype(dy.dtype);
    return conv;
  }
};

extern const ConvAlgorithm kDirect;

// One group's weight, as a matrix for each tap. For the input's gradient, those are transposed.
struct Filter {
  FloatPointer weight;
  Index taps, depth, columns;
  bool is_transposed;

  Filter(const Conv& conv, Index group, bool transposed)
      : weight(conv.weight.at(group * conv.out_channels * conv.in_channels * conv.taps())),
        taps(conv.taps()),
        depth(transposed ? conv.out_channels : conv.in_channels),
        columns(transposed ? conv.in_channels : conv.out_channels),
        is_transposed(transposed) {}

  // Copies some rows of the panel that starts at `column`, those of tap `t` to `to + starts[t]`.
  void pack_panel(Range rows, Index column, const Index* starts, float* to) const;
};

}  // namespace burnjax
