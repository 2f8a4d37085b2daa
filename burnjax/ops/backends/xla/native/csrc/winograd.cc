// 3x3 convolution at stride 1 by Winograd's F(4, 3). A tile of 6x6 inputs gives 4x4 outputs with 36
// products where 144 would be direct. Each of the 36 points has its own matrix product, over the
// channels.
//
// Each output's rounding error is in proportion to the largest input of its tile, whether or not
// its own window holds that input. So the direct convolution takes over the tiles with an outlier.
// A NaN or an infinity would spread over its tile too, so it computes a result that is not finite
// again.
#include <atomic>

#include "conv.h"

namespace burnjax {
namespace {

constexpr Index kPoints = 36;

// An input is an outlier if it is so many times the largest of some window of its tile.
constexpr float kOutlierRatio = 256;

// The polynomials are taken at 0, ±a, ±b and infinity. These round less than 1 and 2 would.
constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float kWeightAt0 = 1 / (a2 * b2);
constexpr float kWeightAtA = 1 / (2 * a2 * (a2 - b2)), kWeightAtB = 1 / (2 * b2 * (b2 - a2));

template <std::size_t N>
using Vecs = std::array<Vec, N>;

INLINE Vecs<6> input_to_points(Vecs<6> x) {
  const Vec even_a = x[4] - b2 * x[2], odd_a = x[3] - b2 * x[1];
  const Vec even_b = x[4] - a2 * x[2], odd_b = x[3] - a2 * x[1];
  return {a2 * b2 * x[0] + (x[4] - (a2 + b2) * x[2]),
          even_a + a * odd_a,
          even_a - a * odd_a,
          even_b + b * odd_b,
          even_b - b * odd_b,
          a2 * b2 * x[1] + (x[5] - (a2 + b2) * x[3])};
}

INLINE Vecs<6> weight_to_points(Vecs<3> w) {
  const Vec even_a = kWeightAtA * (w[0] + a2 * w[2]), even_b = kWeightAtB * (w[0] + b2 * w[2]);
  return {kWeightAt0 * w[0],
          even_a + kWeightAtA * a * w[1],
          even_a - kWeightAtA * a * w[1],
          even_b + kWeightAtB * b * w[1],
          even_b - kWeightAtB * b * w[1],
          w[2]};
}

INLINE Vecs<4> points_to_output(Vecs<6> p) {
  const Vec even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
  return {p[0] + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b,
          a2 * a * odd_a + (b2 * b * odd_b + p[5])};
}

// The transposes of the last two, for the weight's gradient.
INLINE Vecs<6> output_to_points(Vecs<4> y) {
  const Vec even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3];
  const Vec even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
  return {y[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b,
          y[3]};
}

INLINE Vecs<3> points_to_weight(Vecs<6> p) {
  const Vec even_a = kWeightAtA * (p[1] + p[2]), even_b = kWeightAtB * (p[3] + p[4]);
  return {kWeightAt0 * p[0] + even_a + even_b,
          kWeightAtA * a * (p[1] - p[2]) + kWeightAtB * b * (p[3] - p[4]),
          a2 * even_a + (b2 * even_b + p[5])};
}

// Maps the rows and then the columns of a square, whose cells are numbered row by row.
template <std::size_t From, std::size_t To, Vecs<To> (*Map)(Vecs<From>), class Read, class Write>
INLINE void map_square(Read read, Write write) {
  Vecs<To> rows[From];
  Vecs<From> line;
  UNROLL for (std::size_t i = 0; i < From; ++i) {
    UNROLL for (std::size_t j = 0; j < From; ++j) line[j] = read(i * From + j);
    rows[i] = Map(line);
  }
  UNROLL for (std::size_t j = 0; j < To; ++j) {
    UNROLL for (std::size_t i = 0; i < From; ++i) line[i] = rows[i][j];
    const Vecs<To> column = Map(line);
    UNROLL for (std::size_t i = 0; i < To; ++i) write(i * To + j, column[i]);
  }
}

template <class Float>
Float* like(Float*, float* memory) {
  return reinterpret_cast<Float*>(memory);
}

// A matrix for each point.
struct Planes {
  float* data;
  Index row_stride, plane_stride;

  Planes(float* memory, Index rows, Index columns)
      : data(memory),
        row_stride(padded_stride(columns)),
        plane_stride(padded_stride(rows * row_stride)) {}
  static Index size(Index rows, Index columns) {
    return kPoints * Planes(nullptr, rows, columns).plane_stride;
  }
  float* at(Index point, Index row = 0) const {
    return data + point * plane_stride + row * row_stride;
  }
  Planes from(Index row, Index column) const {
    Planes rest = *this;
    rest.data += row * row_stride + column;
    return rest;
  }
};

// Where a tile's outputs cannot be taken from the points.
struct Flaws {
  bool has_outlier = false;
  std::uint16_t zero_windows = 0;  // A bit for each output whose inputs are all zero.
};

// Images, cut into one tile for each 4x4 outputs.
class Tiles {
 public:
  Tiles(const FloatArray& images, const Argument& outputs, Index top = 0, Index left = 0)
      : channels(images.dim(3)),
        count(images.dim(0) * ceil_div(outputs.dim(1), 4) * ceil_div(outputs.dim(2), 4)),
        data_(images.at()),
        height_(images.dim(1)),
        width_(images.dim(2)),
        output_height_(outputs.dim(1)),
        output_width_(outputs.dim(2)),
        top_(top),
        left_(left),
        down_(ceil_div(outputs.dim(1), 4)),
        across_(ceil_div(outputs.dim(2), 4)),
        zeros_(channels) {}

  // Maps the tiles to the points. For inputs, it notes the flaws, and takes outliers' tiles as
  // zero.
  template <std::size_t Side, Vecs<6> (*Map)(Vecs<Side>)>
  void read(Range tiles, const Planes& to, Flaws* flaws = nullptr) const {
    data_.visit([&](auto* all) {
      const Index plane_stride = to.plane_stride;
      auto* const zeros = like(all, zeros_);
      for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
        auto cells = cells_of<Side>(tile, zeros, 0);
        if constexpr (Side == 6) {
          if (!flaws[tile].has_outlier) flaws[tile] = flaws_of(tile, cells);
          if (flaws[tile].has_outlier) cells.fill(zeros);
        }
        float* row = to.at(0, tile - tiles.begin);
        for_vectors(channels, [&](Index c, auto lanes) {
          map_square<Side, 6, Map>(
              [&](Index cell) { return lanes.load(cells[cell] + c); },
              [&](Index point, Vec x) { store(row + point * plane_stride + c, x); });
        });
      }
    });
  }

  Flaws flaws_of(Index tile) const {
    return data_.visit(
        [&](auto* all) { return flaws_of(tile, cells_of<6>(tile, like(all, zeros_), 0)); });
  }

  // Copies a tile to an image of its own.
  template <std::size_t Side>
  void gather(Index tile, FloatPointer to) const {
    for (Index cell : offsets_of<Side>(tile)) {
      convert(cell == kOutside ? FloatPointer(zeros_) : data_ + cell, channels, to);
      to = to + channels;
    }
  }

  // Copies an image of 4x4 cells to a tile.
  void scatter(Index tile, FloatPointer from) const {
    for (Index cell : offsets_of<4>(tile)) {
      if (cell != kOutside) convert(from, channels, data_ + cell);
      from = from + channels;
    }
  }

  void clear(Index tile, std::uint16_t bits) const {
    for (Index cell : offsets_of<4>(tile)) {
      if (cell != kOutside && bits & 1) burnjax::clear(data_ + cell, channels);
      bits >>= 1;
    }
  }

  // Maps the points to some channels of the tiles, and says whether those are finite.
  bool write(Range tiles, Range columns, const Planes& from) const {
    const Scratch outside(columns.size());
    return data_.visit([&](auto* all) {
      const Index plane_stride = from.plane_stride;
      FiniteCheck check;
      for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
        const auto cells = cells_of<4>(tile, like(all, outside), columns.begin);
        const float* row = from.at(0, tile - tiles.begin);
        for_vectors(columns.size(), [&](Index c, auto lanes) {
          Vec sum{};
          map_square<6, 4, points_to_output>(
              [&](Index point) { return lanes.load(row + point * plane_stride + c); },
              [&](Index cell, Vec y) { lanes.store(cells[cell] + c, y), sum += y; });
          check.see(sum);
        });
      }
      return check.passed();
    });
  }

  // Asks for the rows of the images in which these tiles begin.
  void prefetch(Range tiles) const {
    auto start = [&](Index tile) {
      const Index strip = ceil_div(std::min(tile, count), across_);
      return (strip / down_ * height_ + std::min(strip % down_ * 4, height_)) * width_ * channels;
    };
    prefetch_in_products((data_ + start(tiles.begin)).as<float>(),
                         (start(tiles.end) - start(tiles.begin)) >> data_.is_bfloat16);
  }

  const Index channels, count;

 private:
  static constexpr Index kOutside = -1;

  template <class Float>
  Flaws flaws_of(Index tile, const std::array<Float*, 36>& cells) const {
    const Index rows = std::min<Index>(4, output_height_ - tile / across_ % down_ * 4);
    const Index columns = std::min<Index>(4, output_width_ - tile % across_ * 4);
    // Every window holds one of these cells, which settles an ordinary tile.
    const Index upper = std::min<Index>(2, rows) * 6, lower = std::min<Index>(3, rows) * 6;
    const Index left = std::min<Index>(2, columns), right = std::min<Index>(3, columns);
    const Float* middle[] = {cells[upper + left], cells[upper + right], cells[lower + left],
                             cells[lower + right]};
    Vecs<4> of_all{}, of_middle{};
    for_vectors(channels, [&](Index c, auto lanes) {
      UNROLL for (int run = 0; run < 9; ++run) {
        UNROLL for (int i = 0; i < 4; ++i) {
          of_all[i] = max(of_all[i], abs(lanes.load(cells[run * 4 + i] + c)));
        }
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        of_middle[i] = max(of_middle[i], abs(lanes.load(middle[i] + c)));
      }
    });
    const float largest = max_lanes(max(max(of_all[0], of_all[1]), max(of_all[2], of_all[3])));
    const float least = largest / kOutlierRatio;
    // Here one cell may be in every window, and yet not under every tap of the weight's gradient.
    const bool is_corner = rows < 4 && columns < 4;
    if (!is_corner && std::all_of(of_middle.begin(), of_middle.end(),
                                  [&](Vec x) { return max_lanes(x) >= least; })) {
      return {};
    }

    std::uint64_t are_large = 0, are_nonzero = 0;
    for (std::size_t cell = 0; cell < cells.size(); ++cell) {
      Vec sizes{};
      for_vectors(channels, [&](Index c, auto lanes) {
        sizes = max(sizes, abs(lanes.load(cells[cell] + c)));
      });
      are_large |= std::uint64_t{max_lanes(sizes) >= least} << cell;
      are_nonzero |= std::uint64_t{max_lanes(sizes) > 0} << cell;
    }
    if (!are_nonzero) return {};
    // A lone cell among zeros has nothing in its tile to be compared with.
    const bool is_alone = (are_nonzero & (are_nonzero - 1)) == 0;
    Flaws flaws{is_alone || (is_corner && are_large != are_nonzero)};
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) {
        const std::uint64_t window = std::uint64_t{0b000111'000111'000111} << (i * 6 + j);
        if (!(are_nonzero & window)) {
          flaws.zero_windows |= 1 << (i * 4 + j);
        } else if (!(are_large & window)) {
          flaws.has_outlier = true;
        }
      }
    }
    return flaws;
  }

  template <std::size_t Side>
  std::array<Index, Side * Side> offsets_of(Index tile) const {
    const Index image = tile / across_ / down_;
    const Index top = tile / across_ % down_ * 4 - top_, left = tile % across_ * 4 - left_;
    std::array<Index, Side * Side> offsets;
    Index* offset = offsets.data();
    for (Index i = top; i < top + Index(Side); ++i) {
      for (Index j = left; j < left + Index(Side); ++j) {
        const bool is_inside = 0 <= i && i < height_ && 0 <= j && j < width_;
        *offset++ = is_inside ? ((image * height_ + i) * width_ + j) * channels : kOutside;
      }
    }
    return offsets;
  }

  template <std::size_t Side, class Float>
  std::array<Float*, Side * Side> cells_of(Index tile, Float* outside, Index channel) const {
    std::array<Float*, Side * Side> cells;
    Float** cell = cells.data();
    for (Index at : offsets_of<Side>(tile)) {
      *cell++ = at == kOutside ? outside : data_.as<Float>() + at + channel;
    }
    return cells;
  }

  FloatPointer data_;
  Index height_, width_, output_height_, output_width_, top_, left_, down_, across_;
  Zeros zeros_;
};

constexpr Index kMappedRows = 16;

// Maps some rows of one panel of the filter to the points.
void map_panel(const Filter& filter, Range rows, Index column, float* to, Index plane_stride) {
  alignas(64) float taps[9][kMappedRows * kPanel];
  Index starts[9];
  for (Index tap = 0; tap < 9; ++tap) {
    starts[tap] = (filter.is_transposed ? 8 - tap : tap) * kMappedRows * kPanel;
  }
  const Index width = std::min(kPanel, filter.columns - column);
  for (Index first = rows.begin; first < rows.end;
       first += kMappedRows, to += kMappedRows * kPanel) {
    const Index count = std::min(kMappedRows, rows.end - first);
    filter.pack_panel({first, first + count}, column, starts, taps[0]);
    for (Index row = 0; row < count; ++row) {
      for (Index at = row * kPanel; at < row * kPanel + width; at += kLanes) {
        map_square<3, 6, weight_to_points>(
            [&](Index tap) { return load(taps[tap] + at); },
            [&](Index point, Vec w) { store(to + point * plane_stride + at, w); });
      }
    }
  }
}

// Calls `run(patches, tiles)` for some of the tiles with an outlier at a time. `patches` is `conv`
// on a batch of those tiles, whose `x` and `y` are still to be filled.
template <class Run>
void for_outliers(const Conv& conv, bool is_backward, const std::vector<Flaws>& flaws, Run run) {
  constexpr Index kBatch = 256;
  std::vector<Index> all;
  for (std::size_t tile = 0; tile < flaws.size(); ++tile) {
    if (flaws[tile].has_outlier) all.push_back(tile);
  }
  const Axis axis = is_backward ? Axis{4, 6, 3, 1, 1, 2} : Axis{6, 4, 3, 1, 1, 0};
  for (Index block = 0; block < ceil_div(all.size(), kBatch); ++block) {
    const Range own = block_of(all.size(), kBatch, block);
    Conv patches = conv;
    patches.batch = own.size(), patches.axes[1] = patches.axes[2] = axis;
    const Index x_dims[] = {own.size(), axis.in, axis.in, conv.in_channels};
    const Index y_dims[] = {own.size(), axis.out, axis.out, conv.out_channels};
    patches.x.dims = x_dims, patches.x.size = own.size() * axis.in * axis.in * x_dims[3];
    patches.y.dims = y_dims, patches.y.size = own.size() * axis.out * axis.out * y_dims[3];
    const Buffer x(patches.x.size), y(patches.y.size);
    patches.x.data = x, patches.y.data = y;
    run(patches, all.data() + own.begin);
  }
}

// With many tiles, the filter is mapped once, and each thread takes a few tiles at a time.
bool convolve_by_tiles(const Threads& threads, const Tiles& x, const Filter& filter, const Tiles& y,
                       Flaws* flaws) {
  const Index tile_block =
      std::min<Index>(4, ceil_div(x.count, threads.count * kTileRows)) * kTileRows;
  const Index depth = filter.depth, columns = filter.columns;
  const Index plane_stride = padded_stride(packed_size(depth, columns));
  const Buffer weights(kPoints * plane_stride);
  const Index runs = ceil_div(depth, kMappedRows);
  threads.for_ranges(ceil_div(columns, kPanel) * runs, kPoints * kMappedRows * kPanel,
                     [&](Range own) {
                       for (Index item = own.begin; item < own.end; ++item) {
                         const Index column = item / runs * kPanel;
                         const Range rows = block_of(depth, kMappedRows, item % runs);
                         map_panel(filter, rows, column,
                                   weights + column * depth + rows.begin * kPanel, plane_stride);
                       }
                     });
  std::atomic<bool> is_finite{true};
  const Index cost = tile_block * kPoints * (depth + columns);
  threads.for_ranges(ceil_div(x.count, tile_block), cost, [&](Range blocks) {
    const Scratch input_memory(Planes::size(tile_block, depth));
    const Scratch output_memory(Planes::size(tile_block, columns));
    const Planes inputs(input_memory, tile_block, depth);
    const Planes outputs(output_memory, tile_block, columns);
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Range tiles = block_of(x.count, tile_block, block);
      x.read<6, input_to_points>(tiles, inputs, flaws);
      y.prefetch(tiles);
      x.prefetch({tiles.end, tiles.end + tile_block});
      for (Index point = 0; point < kPoints; ++point) {
        multiply({tiles.size(), columns, depth}, Matrix{inputs.at(point), inputs.row_stride},
                 {weights + point * plane_stride, kPanel, depth * kPanel},
                 {outputs.at(point), outputs.row_stride});
      }
      if (!y.write(tiles, {0, columns}, outputs)) is_finite = false;
    }
  });
  return is_finite;
}

// With few tiles, they are mapped once, and the filter a block at a time as it is used.
bool convolve_by_panels(const Threads& threads, const Tiles& x, const Filter& filter,
                        const Tiles& y, Flaws* flaws) {
  constexpr Index kPanelDepth = 2048 / kPanel, kPlaneStride = padded_stride(kPanelDepth * kPanel);
  const Buffer input_memory(Planes::size(x.count, filter.depth));
  const Planes inputs(input_memory, x.count, filter.depth);
  threads.for_ranges(x.count, kPoints * filter.depth, [&](Range tiles) {
    x.read<6, input_to_points>(tiles, inputs.from(tiles.begin, 0), flaws);
  });
  std::atomic<bool> is_finite{true};
  // With more threads than panels, several map the same one, each for some of the tiles.
  const Index panels = ceil_div(filter.columns, kPanel);
  const Index parts = std::min(ceil_div(threads.count, panels), ceil_div(x.count, kTileRows));
  threads.for_each(panels * parts, [&](Index item) {
    const Range columns = block_of(filter.columns, kPanel, item / parts);
    const Range tiles = part_of(x.count, parts, item % parts);
    const Index count = tiles.size();
    const Scratch weights(kPoints * kPlaneStride), output_memory(Planes::size(count, kPanel));
    const Planes outputs(output_memory, count, kPanel);
    for (Index block = 0; block < ceil_div(filter.depth, kPanelDepth); ++block) {
      const Range depth = block_of(filter.depth, kPanelDepth, block);
      map_panel(filter, depth, columns.begin, weights, kPlaneStride);
      for (Index point = 0; point < kPoints; ++point) {
        prefetch_in_products(inputs.at((point + 1) % kPoints, tiles.begin) + depth.begin,
                             depth.size(), count, inputs.row_stride);
        multiply({count, columns.size(), depth.size()},
                 Matrix{inputs.at(point, tiles.begin) + depth.begin, inputs.row_stride},
                 {weights + point * kPlaneStride, kPanel}, {outputs.at(point), outputs.row_stride},
                 block > 0);
      }
    }
    if (!y.write(tiles, columns, outputs)) is_finite = false;
  });
  return is_finite;
}

bool convolve(const Conv& conv, bool is_backward) {
  auto padding = [&](const Axis& axis) { return is_backward ? 2 - axis.before : axis.before; };
  const FloatArray& result = is_backward ? conv.x : conv.y;
  const Tiles x(is_backward ? conv.y : conv.x, result, padding(conv.axes[1]),
                padding(conv.axes[2]));
  const Filter filter(conv, 0, is_backward);
  const auto schedule = x.count > filter.columns ? convolve_by_tiles : convolve_by_panels;
  const Tiles y(result, result);
  std::vector<Flaws> flaws(x.count);
  if (!schedule(conv.threads, x, filter, y, flaws.data())) return false;
  for (Index tile = 0; tile < x.count; ++tile) {
    if (flaws[tile].zero_windows) y.clear(tile, flaws[tile].zero_windows);
  }
  for_outliers(conv, is_backward, flaws, [&](const Conv& patches, const Index* tiles) {
    const FloatPointer from = (is_backward ? patches.y : patches.x).at();
    const FloatPointer to = (is_backward ? patches.x : patches.y).at();
    for (Index i = 0; i < patches.batch; ++i) x.gather<6>(tiles[i], from + i * 36 * x.channels);
    (is_backward ? kDirect.input_grad : kDirect.output)(patches);
    for (Index i = 0; i < patches.batch; ++i) y.scatter(tiles[i], to + i * 16 * y.channels);
  });
  return true;
}

// The weight's gradient at each point is `inputs.T @ cotangents`, a sum over the tiles.
class WeightGrad {
 public:
  explicit WeightGrad(const Conv& conv)
      : conv_(conv),
        threads_(conv.threads),
        x_(conv.x, conv.y, conv.axes[1].before, conv.axes[2].before),
        dy_(conv.y, conv.y),
        around_dy_(conv.y, conv.y, 1, 1),
        dweight_(conv.weight.at()),
        flaws_(x_.count) {}

  bool compute() {
    2 * x_.count > x_.channels + dy_.channels ? by_tiles() : by_blocks();
    for_outliers(conv_, false, flaws_,
                 [&](const Conv& patches, const Index* tiles) { add_directly(patches, tiles); });
    return is_finite_;
  }

 private:
  static constexpr Index kRowBlock = 48, kColumnBlock = 64;

  // A tile is left out if either has an outlier.
  void read(Range tiles, const Planes& inputs, const Planes& cotangents) {
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      flaws_[tile] = around_dy_.flaws_of(tile);
      dy_.read<4, output_to_points>({tile, tile + 1}, cotangents.from(tile - tiles.begin, 0));
    }
    x_.read<6, input_to_points>(tiles, inputs, flaws_.data());
  }

  void add_directly(Conv patches, const Index* tiles) {
    for (Index i = 0; i < patches.batch; ++i) {
      x_.gather<6>(tiles[i], patches.x.at(i * 36 * x_.channels));
      dy_.gather<4>(tiles[i], patches.y.at(i * 16 * dy_.channels));
    }
    const Buffer share(patches.weight.size);
    patches.weight.data = share;
    kDirect.weight_grad(patches);
    FiniteCheck check;
    dweight_.visit([&](auto* total) {
      for_vectors(patches.weight.size, [&](Index at, auto lanes) {
        const Vec sum = lanes.load(total + at) + lanes.load(like(total, share) + at);
        lanes.store(total + at, sum), check.see(sum);
      });
    });
    if (!check.passed()) is_finite_ = false;
  }

  void sum_tiles(const Threads& threads, Range own, const Planes& sums) {
    const Index rows = x_.channels, columns = dy_.channels;
    const Index block_size = rows + columns > 128 ? 64 : 32;
    const Scratch input_memory(Planes::size(block_size, rows));
    const Scratch cotangent_memory(Planes::size(block_size, columns));
    const Planes inputs(input_memory, block_size, rows);
    const Planes cotangents(cotangent_memory, block_size, columns);
    for (Index first = own.begin; first < own.end; first += block_size) {
      const Index count = std::min(block_size, own.end - first), next = first + count;
      threads.for_ranges(count, kPoints * (rows + columns), [&](Range some) {
        read({first + some.begin, first + some.end}, inputs.from(some.begin, 0),
             cotangents.from(some.begin, 0));
      });
      x_.prefetch({next, next + block_size});
      dy_.prefetch({next, next + block_size});
      threads.for_ranges(kPoints, rows * columns * count / 16, [&](Range points) {
        multiply_points(points, {rows, columns, count}, inputs, cotangents, sums,
                        first > own.begin);
      });
    }
  }

  // With many tiles, each of a few parts maps its own, and has its own sum.
  void by_tiles() {
    const Index rows = x_.channels, columns = dy_.channels, size = Planes::size(rows, columns);
    Index parts = 2;
    while (parts < 16 && parts * (rows + columns) < x_.count / 2) parts *= 2;
    parts = std::min(parts, x_.count);
    const Buffer memory(parts * size);
    auto sums_of = [&](Index part) { return Planes(memory + part * size, rows, columns); };
    if (threads_.count > parts) {
      for (Index part = 0; part < parts; ++part) {
        sum_tiles(threads_, part_of(x_.count, parts, part), sums_of(part));
      }
    } else {
      threads_.for_each(parts, [&](Index part) {
        sum_tiles({1, {}}, part_of(x_.count, parts, part), sums_of(part));
      });
    }
    const Planes sums(memory, rows, columns);
    threads_.for_each(ceil_div(rows, 8), [&](Index block) {
      const Range own = block_of(rows, 8, block);
      for (Index part = 1; part < parts; ++part) {
        for (Index point = 0; point < kPoints; ++point) {
          for (Index row = own.begin; row < own.end; ++row) {
            add_to(sums.at(point, row), sums.at(point, row) + part * size, columns);
          }
        }
      }
      write(own, {0, columns}, sums.from(own.begin, 0));
    });
  }

  // With few, all are mapped first. The sums are four times the weight, and are never stored whole.
  void by_blocks() {
    const Buffer input_memory(Planes::size(x_.count, x_.channels));
    const Buffer cotangent_memory(Planes::size(x_.count, dy_.channels));
    const Planes inputs(input_memory, x_.count, x_.channels);
    const Planes cotangents(cotangent_memory, x_.count, dy_.channels);
    threads_.for_ranges(x_.count, kPoints * (x_.channels + dy_.channels), [&](Range tiles) {
      read(tiles, inputs.from(tiles.begin, 0), cotangents.from(tiles.begin, 0));
    });
    const Index row_blocks = ceil_div(x_.channels, kRowBlock);
    threads_.for_each(row_blocks * ceil_div(dy_.channels, kColumnBlock), [&](Index block) {
      const Range rows = block_of(x_.channels, kRowBlock, block % row_blocks);
      const Range columns = block_of(dy_.channels, kColumnBlock, block / row_blocks);
      const Scratch memory(Planes::size(kRowBlock, kColumnBlock));
      const Planes sums(memory, kRowBlock, kColumnBlock);
      multiply_points({0, kPoints}, {rows.size(), columns.size(), x_.count},
                      inputs.from(0, rows.begin), cotangents.from(0, columns.begin), sums, false);
      write(rows, columns, sums);
    });
  }

  static void multiply_points(Range points, ProductSize size, Planes inputs, Planes cotangents,
                              Planes sums, bool adds) {
    for (Index point = points.begin; point < points.end; ++point) {
      multiply(size, Matrix{inputs.at(point), 1, inputs.row_stride},
               {cotangents.at(point), cotangents.row_stride}, {sums.at(point), sums.row_stride},
               adds);
    }
  }

  void write(Range rows, Range columns, const Planes& sums) {
    alignas(64) float taps[kRowBlock * 9][kLanes];
    FiniteCheck check;
    for_vectors(columns.size(), [&](Index c, auto lanes) {
      for (Index row = 0; row < rows.size(); ++row) {
        Vec sum{};
        map_square<6, 3, points_to_weight>(
            [&](Index point) { return lanes.load(sums.at(point, row) + c); },
            [&](Index tap, Vec w) { store(taps[row * 9 + tap], w), sum += w; });
        check.see(sum);
      }
      const FloatPointer corner = dweight_ + ((columns.begin + c) * x_.channels + rows.begin) * 9;
      write_rows(lanes.count, rows.size() * 9, corner, x_.channels * 9, nullptr, [&](Product to) {
        transpose_matrix(taps[0], kLanes, rows.size() * 9, lanes.count, to.data, to.row_stride);
      });
    });
    if (!check.passed()) is_finite_ = false;
  }

  const Conv& conv_;
  const Threads& threads_;
  const Tiles x_, dy_, around_dy_;
  const FloatPointer dweight_;
  std::vector<Flaws> flaws_;
  std::atomic<bool> is_finite_{true};
};

void output(const Conv& conv) {
  if (!convolve(conv, false)) kDirect.output(conv);
}

void input_grad(const Conv& conv) {
  if (!convolve(conv, true)) kDirect.input_grad(conv);
}

void weight_grad(const Conv& conv) {
  if (!WeightGrad(conv).compute()) kDirect.weight_grad(conv);
}

void check(const Conv& conv) {
  conv.weight.shaped({kAny, conv.x.dim(-1), 3, 3});
  for (const Axis& axis : conv.axes) {
    require(axis.stride == 1 && axis.dilation == 1, "`stride` and `dilation` to be 1");
  }
}

constexpr ConvAlgorithm kWinograd{check, output, input_grad, weight_grad};
const Register<ConvForward<kWinograd>> kForward("winograd");
const Register<ConvBackward<kWinograd>> kBackward("winograd_grads");

}  // namespace
}  // namespace burnjax
