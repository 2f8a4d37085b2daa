// Direct convolution of any shape, as a matrix product whose left operand is gathered from the
// image. No patches are stored, so it also suits few channels.
#include "conv.h"

#include <numeric>

#include "few_rows.h"

namespace burnjax {
namespace {

using Indices = std::vector<Index>;
using PerAxis = std::array<Index, 3>;

constexpr Index kPixelBlock = 240;  // Pixels in one product.

// Along one axis, output `targets[i]` reads input `sources[i] + shifts[j]` with tap `taps[j]`.
struct Walk {
  Indices targets, sources, taps, shifts;
};
using Pass = std::array<Walk, 3>;

Indices steps(Index count, Index step = 1, Index first = 0) {
  Indices all(count);
  for (Index i = 0; i < count; ++i) all[i] = first + i * step;
  return all;
}

Walk forward_walk(const Axis& axis) {
  return {steps(axis.out), steps(axis.out, axis.stride, -axis.before), steps(axis.kernel),
          steps(axis.kernel, axis.dilation)};
}

// Inputs with the same remainder by the stride meet the same taps, so no zeros are multiplied.
std::vector<Walk> backward_walks(const Axis& axis) {
  std::vector<Walk> walks(axis.stride);
  for (Index i = 0; i < axis.in; ++i) {
    const Index phase = ((i + axis.before) % axis.stride + axis.stride) % axis.stride;
    walks[phase].targets.push_back(i);
    walks[phase].sources.push_back((i + axis.before - phase) / axis.stride);
  }
  for (Index tap = 0; tap < axis.kernel; ++tap) {
    Walk& walk = walks[tap * axis.dilation % axis.stride];
    walk.taps.push_back(tap);
    walk.shifts.push_back(-(tap * axis.dilation / axis.stride));
  }
  return walks;
}

PerAxis lengths(const Conv& conv, Index Axis::* length) {
  return {conv.axes[0].*length, conv.axes[1].*length, conv.axes[2].*length};
}

PerAxis strides_of(PerAxis size, Index channels) {
  return {size[1] * size[2] * channels, size[2] * channels, channels};
}

// The offset of each combination of one index from each axis.
Indices offsets(const Pass& pass, Indices Walk::* indices, PerAxis strides) {
  Indices all;
  all.reserve((pass[0].*indices).size() * (pass[1].*indices).size() * (pass[2].*indices).size());
  for (Index i : pass[0].*indices) {
    for (Index j : pass[1].*indices) {
      for (Index k : pass[2].*indices) {
        all.push_back(i * strides[0] + j * strides[1] + k * strides[2]);
      }
    }
  }
  return all;
}

// The offsets of the same pixels in each image of a batch.
struct Pixels {
  Indices in_image;
  Index image_stride;

  void list(Range range, Index* to) const {
    const Index count = in_image.size();
    Index start = range.begin / count * image_stride, pixel = range.begin % count;
    for (Index i = 0; i < range.size(); ++i) {
      to[i] = start + in_image[pixel];
      if (++pixel == count) pixel = 0, start += image_stride;
    }
  }
};

// How images in bfloat16 become the floats of a left operand.
enum class Pairing {
  kNone,      // They are widened.
  kChannels,  // Neighbouring channels pair up, as they are stored.
  kImages,    // The first half of the batch pairs up with the second.
};

// Images with the zeros around them that the passes read. They are copied only if need be.
class PaddedImages {
 public:
  PaddedImages(const Threads& threads, const FloatArray& images, PerAxis size,
               const std::vector<Pass>& passes, Pairing pairing = Pairing::kNone) {
    PerAxis before{}, end = size, padded;
    for (int axis = 0; axis < 3; ++axis) {
      for (const Pass& pass : passes) {
        if (pass[axis].sources.empty()) continue;
        for (Index shift : pass[axis].shifts) {
          before[axis] = std::max(before[axis], -(pass[axis].sources.front() + shift));
          end[axis] = std::max(end[axis], pass[axis].sources.back() + shift + 1);
        }
      }
      padded[axis] = before[axis] + end[axis];
    }
    const bool pairs_channels = pairing == Pairing::kChannels;
    const Index channels = images.dim(-1) >> pairs_channels, row_size = size[2] * channels;
    const Index batch = images.dim(0) >> (pairing == Pairing::kImages);
    const FloatPointer x{images.data, images.is_bfloat16() && !pairs_channels};
    origin = x.as<float>();
    strides_ = strides_of(padded, channels);
    image_stride_ = padded[0] * strides_[0];
    if (padded == size && !x.is_bfloat16) return;

    copy_ = Buffer(batch * image_stride_);
    origin = copy_ + before[0] * strides_[0] + before[1] * strides_[1] + before[2] * channels;
    threads.for_ranges(batch * padded[0] * padded[1], strides_[1], [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index image = row / padded[1] / padded[0];
        const Index i = row / padded[1] % padded[0] - before[0], j = row % padded[1] - before[1];
        float *to = copy_ + row * strides_[1], *row_end = to + strides_[1];
        if (0 <= i && i < size[0] && 0 <= j && j < size[1]) {
          to = std::fill_n(to, before[2] * channels, 0.0f);
          const FloatPointer from = x + ((image * size[0] + i) * size[1] + j) * row_size;
          if (pairing == Pairing::kImages) {
            pair(from.as<Bfloat16>(), from.as<Bfloat16>() + images.size / 2, row_size, to);
          } else if (x.is_bfloat16) {
            convert(from, row_size, to);
          } else {
            std::memcpy(to, from.data, row_size * sizeof(float));
          }
          to += row_size;
        }
        std::fill(to, row_end, 0.0f);
      }
    });
  }

  Pixels windows(const Pass& pass) const {
    return {offsets(pass, &Walk::sources, strides_), image_stride_};
  }

  // The offsets within a window, tap by tap.
  Indices patch(const Pass& pass, Index channels) const {
    const Indices shifts = offsets(pass, &Walk::shifts, strides_);
    Indices all(shifts.size() * channels);
    for (std::size_t tap = 0; tap < shifts.size(); ++tap) {
      std::iota(&all[tap * channels], &all[tap * channels] + channels, shifts[tap]);
    }
    return all;
  }

  const float* origin;

 private:
  Buffer copy_;
  PerAxis strides_;
  Index image_stride_;
};

// `right` holds the panels of one group after those of another.
void multiply_patches(const Conv& conv, const Filter& filter, const float* images,
                      const Pixels& sources, const Indices& patch, Panels right,
                      FloatPointer result, const Pixels& targets) {
  const Index pixels = conv.batch * targets.in_image.size(), depth = patch.size();
  const Index panels = ceil_div(filter.columns, kPanel), tiles = ceil_div(pixels, kTileRows);
  // With few pixels, the columns are split too.
  const Index row_parts = ceil_div(pixels, kPixelBlock);
  const Index column_parts = std::min(panels, ceil_div(4 * conv.threads.count, row_parts));
  const Index parts = row_parts * column_parts;
  const Index cost = pixels * filter.columns * (depth / 16 + 1) / parts;
  conv.threads.for_ranges(parts * conv.groups, cost, [&](Range range) {
    Index from[kPixelBlock], to[kPixelBlock];
    for (Index item = range.begin; item < range.end; ++item) {
      const Index group = item % conv.groups, part = item / conv.groups;
      const Range rows = part_of(tiles, row_parts, part / column_parts).times(kTileRows, pixels);
      const Range columns =
          part_of(panels, column_parts, part % column_parts).times(kPanel, filter.columns);
      sources.list(rows, from);
      targets.list(rows, to);
      const Gathered left{images + group * (filter.depth >> right.has_pairs), from, patch.data()};
      const FloatPointer corner = result + (group * filter.columns + columns.begin);
      write_rows(rows.size(), columns.size(), corner, 0, to, [&](Product sums) {
        multiply({rows.size(), columns.size(), depth}, left,
                 right.from_column(group * panels * kPanel + columns.begin), sums);
      });
    }
  });
}

void convolve(const Conv& conv, const std::vector<Pass>& passes, bool is_backward) {
  const PerAxis in = lengths(conv, &Axis::in), out = lengths(conv, &Axis::out);
  const Filter filter(conv, 0, is_backward);
  const bool has_pairs = kHasDotProducts && conv.x.is_bfloat16() && filter.depth % 2 == 0;
  const PaddedImages images(conv.threads, is_backward ? conv.y : conv.x, is_backward ? out : in,
                            passes, has_pairs ? Pairing::kChannels : Pairing::kNone);

  // The taps of each pass are packed together.
  Indices tap_starts(filter.taps);
  Index packed_depth = 0;
  for (const Pass& pass : passes) {
    for (Index tap : offsets(pass, &Walk::taps, strides_of(lengths(conv, &Axis::kernel), 1))) {
      tap_starts[tap] = packed_depth * kPanel;
      packed_depth += filter.depth;
    }
  }
  const Index panels = ceil_div(filter.columns, kPanel), panel_size = packed_depth * kPanel;
  const Buffer packed(conv.groups * panels * panel_size);
  conv.threads.for_ranges(conv.groups * panels, panel_size, [&](Range range) {
    for (Index i = range.begin; i < range.end; ++i) {
      Filter(conv, i / panels, is_backward)
          .pack_panel({0, filter.depth}, i % panels * kPanel, tap_starts.data(),
                      packed + i * panel_size);
      if (has_pairs) pair_rows({packed + i * panel_size, kPanel}, packed_depth, kPanel);
    }
  });

  const FloatArray& result = is_backward ? conv.x : conv.y;
  const PerAxis result_strides = strides_of(is_backward ? in : out, result.dim(-1));
  Index first_depth = 0;
  for (const Pass& pass : passes) {
    const Pixels sources = images.windows(pass);
    const Pixels targets{offsets(pass, &Walk::targets, result_strides), result.size / conv.batch};
    const Indices patch = images.patch(pass, filter.depth >> has_pairs);
    const Panels right = Panels{packed, kPanel, panel_size, has_pairs}.from_depth(first_depth);
    if (!targets.in_image.empty()) {
      multiply_patches(conv, filter, images.origin, sources, patch, right, result.at(), targets);
    }
    first_depth += patch.size();
  }
}

Pass forward_pass(const Conv& conv) {
  return {forward_walk(conv.axes[0]), forward_walk(conv.axes[1]), forward_walk(conv.axes[2])};
}

// So few pixels would not repay packing the weight. Their patches are stored, in its order.
void convolve_few_pixels(const Conv& conv, Index pixels) {
  const Pass pass = forward_pass(conv);
  const PaddedImages images(conv.threads, conv.x, lengths(conv, &Axis::in), {pass});
  const Indices taps = images.patch(pass, 1);
  const Weight weight(conv.weight, conv.out_channels);
  const Buffer patches(pixels * weight.width);
  Index starts[kFewRows];
  images.windows(pass).list({0, pixels}, starts);
  conv.threads.for_ranges(pixels, weight.width, [&](Range own) {
    for (Index pixel = own.begin; pixel < own.end; ++pixel) {
      const float* from = images.origin + starts[pixel];
      float* to = patches + pixel * weight.width;
      for (Index tap = 0, count = taps.size(); tap < count; ++tap) {
        for (Index c = 0; c < conv.in_channels; ++c) to[c * count + tap] = from[taps[tap] + c];
      }
    }
  });
  multiply_few_rows(conv.threads, patches.get(), pixels, weight, conv.y.at());
}

void output(const Conv& conv) {
  const Index pixels = conv.y.size / conv.y.dim(-1);
  if (conv.groups == 1 && pixels <= std::min(kFewRows, conv.out_channels / 4)) {
    return convolve_few_pixels(conv, pixels);
  }
  convolve(conv, {forward_pass(conv)}, false);
}

void input_grad(const Conv& conv) {
  std::vector<Pass> passes;
  const std::vector<Walk> heights = backward_walks(conv.axes[1]),
                          widths = backward_walks(conv.axes[2]);
  for (const Walk& depth : backward_walks(conv.axes[0])) {
    for (const Walk& height : heights) {
      for (const Walk& width : widths) {
        passes.push_back({depth, height, width});
      }
    }
  }
  convolve(conv, passes, true);
}

// As `pack`. Unless `partner` is 0, each cotangent pairs up with the one that far after it.
Panels pack_cotangents(FloatPointer dy, Index stride, Index partner, Index depth, Index columns,
                       float* to) {
  if (!dy.is_bfloat16) return pack({dy.as<float>(), stride}, depth, columns, to);
  for (Index k = 0; k < depth; ++k) {
    const Bfloat16* row = dy.as<Bfloat16>() + k * stride;
    for_vectors(columns, [&](Index j, auto lanes) {
      const Vec own = lanes.load(row + j);
      store(to + j / kPanel * kPanel * depth + k * kPanel + j % kPanel,
            partner ? paired(own, lanes.load(row + partner + j)) : own);
    });
  }
  return {to, kPanel, depth * kPanel, partner > 0};
}

// The same product, in which a patch's offsets and the pixels swap roles.
void weight_grad(const Conv& conv) {
  constexpr Index kRowBlock = 384, kColumnBlock = 128, kMinItems = 16;
  const Pass pass = forward_pass(conv);
  const bool has_pairs = kHasDotProducts && conv.x.is_bfloat16() && conv.batch % 2 == 0;
  const PaddedImages images(conv.threads, conv.x, lengths(conv, &Axis::in), {pass},
                            has_pairs ? Pairing::kImages : Pairing::kNone);
  const Pixels sources = images.windows(pass);
  const Indices patch = images.patch(pass, conv.in_channels);
  const Index rows = patch.size(), columns = conv.out_channels, dy_stride = conv.y.dim(-1);
  const Index pixels = (conv.batch >> has_pairs) * sources.in_image.size();

  // A small gradient is summed in parts, each over some of the pixels.
  const Index row_blocks = ceil_div(rows, kRowBlock),
              column_blocks = ceil_div(columns, kColumnBlock);
  const Index blocks = conv.groups * row_blocks * column_blocks;
  const Index parts =
      std::clamp<Index>((pixels << has_pairs) / (2 * kPixelBlock), 1, ceil_div(kMinItems, blocks));
  const Index stride = padded_stride(columns), part_size = conv.groups * rows * stride;
  const Buffer sums(parts * part_size);
  Indices weight_order(rows);
  for (Index i = 0; i < rows; ++i) {
    weight_order[i] = (i % conv.in_channels * conv.taps() + i / conv.in_channels) * stride;
  }

  conv.threads.for_each(parts * blocks, [&](Index item) {
    const Index part = item / blocks, group = item % blocks / (row_blocks * column_blocks);
    const Range own_rows = part_of(rows, row_blocks, item / column_blocks % row_blocks);
    const Range own_columns = block_of(columns, kColumnBlock, item % column_blocks);
    const Range own_pixels = part_of(pixels, parts, part);
    const Product total{sums + part * part_size + group * rows * stride + own_columns.begin, 0,
                        &weight_order[own_rows.begin]};
    const Scratch packed(packed_size(kPixelBlock, own_columns.size()));
    Index from[kPixelBlock];
    for (Index first = own_pixels.begin; first < own_pixels.end; first += kPixelBlock) {
      const Index depth = std::min(kPixelBlock, own_pixels.end - first);
      sources.list({first, first + depth}, from);
      const FloatPointer dy = conv.y.at(first * dy_stride + group * columns + own_columns.begin);
      const Panels cotangents = pack_cotangents(dy, dy_stride, has_pairs * conv.y.size / 2, depth,
                                                own_columns.size(), packed);
      multiply({own_rows.size(), own_columns.size(), depth},
               Gathered{images.origin + group * conv.in_channels, &patch[own_rows.begin], from},
               cotangents, total, first > own_pixels.begin);
    }
  });

  const Index runs = ceil_div(rows, kCacheLine);
  conv.threads.for_ranges(conv.groups * runs, parts * kCacheLine * stride, [&](Range range) {
    for (Index i = range.begin; i < range.end; ++i) {
      const Index group = i / runs;
      const Range run = block_of(rows, kCacheLine, i % runs);
      float* total = sums + (group * rows + run.begin) * stride;
      for (Index part = 1; part < parts; ++part) {
        for (Index row = 0; row < run.size(); ++row) {
          add_to(total + row * stride, total + part * part_size + row * stride, columns);
        }
      }
      const FloatPointer corner = conv.weight.at(group * columns * rows + run.begin);
      write_rows(columns, run.size(), corner, rows, nullptr, [&](Product to) {
        transpose(total, stride, run.size(), columns, to.data, to.row_stride);
      });
    }
  });
}

}  // namespace

Conv::Conv(const Call& call, const Argument& x, const Argument& weight, const Argument& y)
    : threads(call.threads),
      x(x),
      weight(weight.of_rank(x.rank).of_dtype(x.dtype)),
      y(y.of_rank(x.rank).of_dtype(x.dtype)),
      batch(x.dim(0)),
      groups(call.option("groups", 1, weight.dim(0))),
      in_channels(weight.dim(1)),
      out_channels(weight.dim(0) / groups) {
  require(3 <= x.rank && x.rank <= 5, "`x` to have 1 to 3 spatial dims");
  x.with_dim(-1, groups * in_channels);
  weight.with_dim(0, groups * out_channels);
  y.with_dim(0, batch).with_dim(-1, weight.dim(0));
  for (Index dim = 1; dim < x.rank - 1; ++dim) {
    const Axis& axis = axes[dim + 4 - x.rank] = {x.dim(dim),
                                                 y.dim(dim),
                                                 weight.dim(dim + 1),
                                                 call.option("stride", 1),
                                                 call.option("dilation", 1),
                                                 call.option("before")};
    const Index padded = axis.before + axis.in + call.option("after");
    y.with_dim(dim, (padded - (axis.kernel - 1) * axis.dilation - 1 + axis.stride) / axis.stride);
  }
}

void Filter::pack_panel(Range rows, Index column, const Index* starts, float* to) const {
  const Index width = std::min(kPanel, columns - column);
  if (width % kLanes) {
    for (Index tap = 0; tap < taps; ++tap) std::fill_n(to + starts[tap], rows.size() * kPanel, 0.f);
  }
  weight.visit([&](auto* all) {
    if (is_transposed) {
      for (Index k = rows.begin; k < rows.end; ++k, to += kPanel) {
        const auto* from = all + (k * columns + column) * taps;
        if (taps == 1) {
          convert(from, width, to + starts[0]);
        } else {
          transpose(from, taps, width, taps, [&](Index tap) { return to + starts[tap]; });
        }
      }
    } else if (taps == 1 && !weight.is_bfloat16) {
      transpose_matrix(weight.as<float>() + column * depth + rows.begin, depth, width, rows.size(),
                       to + starts[0], kPanel);
    } else {
      // `transpose` asks for the rows in order, which spares a division for each.
      Index tap = -1;
      transpose(all + (column * depth + rows.begin) * taps, depth * taps, width, rows.size() * taps,
                [&](Index) {
                  if (++tap == taps) tap = 0, to += kPanel;
                  return to + starts[tap];
                });
    }
  });
}

const ConvAlgorithm kDirect{[](const Conv&) {}, output, input_grad, weight_grad};
const Register<ConvForward<kDirect>> kForward("conv");
const Register<ConvBackward<kDirect>> kBackward("conv_grads");

}  // namespace burnjax
