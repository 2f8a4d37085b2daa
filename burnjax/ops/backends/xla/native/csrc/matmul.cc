// The product of two matrices, on all threads.
#include "block_product.h"

namespace burnjax {
namespace {

// With a shared right operand, blocks are small, so that no thread waits long at the end.
constexpr Index kSharedRows = 48, kSharedColumns = 768;

// How the work is split: into parts of the depth, each with its own sum, and blocks of the result.
struct Grid {
  bool shares_right;  // Whether the right operand is packed once, for all threads.
  Index parts, rows, columns;
};

// left @ weight + thin_left @ thin_right
struct Matmul : Call {
  bool transposes_left = option("transposes_left", 0, 1);
  bool transposes_right = option("transposes_right", 0, 1);
  FloatArray lhs = input("left").of_rank(2);
  Index height = lhs.dim(transposes_left), depth = lhs.dim(!transposes_left);
  Weight weight{*this, 2};
  Index width = transposes_right ? weight.height : weight.width;
  Array<float> thin_left = input("thin_left", kOptional).shaped({height, kAny});
  Index rank = thin_left.dim(-1);
  Array<float> thin_right = input("thin_right", only_if(thin_left)).shaped({rank, width});
  FloatArray y = result("y").shaped({height, width});

  void run() const;
  Grid grid() const;
  Buffer pack(const Operand& right) const;

  Range own_columns(Index blocks, Index block) const {
    return part_of(ceil_div(width, kPanel), blocks, block).times(kPanel, width);
  }
};

// Rows and columns share no sum, so the number of threads may decide their blocks.
Grid Matmul::grid() const {
  constexpr Index kMinPartDepth = 256;  // A small result is summed in parts.
  const Index parts =
      std::clamp<Index>(std::min(depth / kMinPartDepth, (1 << 19) / (height * width)), 1, 8);
  const Index panels = ceil_div(width, kPanel), items = 4 * threads.count;

  constexpr Index kMinRows = 256, kMaxPacked = 1 << 22;  // To repay a trip to the L3 cache.
  if (height >= (parts > 1 ? 4 : 1) * kMinRows && packed_size(depth, width) <= kMaxPacked) {
    const Index rows = ceil_div(height, kSharedRows);
    const Index columns = std::max(ceil_div(width, kSharedColumns), ceil_div(items, rows));
    return {true, 1, rows, std::min(panels, columns)};
  }

  const Index wanted = ceil_div(items, parts);
  Index columns = ceil_div(width, kOwnColumns);
  Index rows = std::clamp<Index>(height / kOwnRows, 1, ceil_div(wanted, columns));
  columns = std::min(panels, std::max(columns, wanted / rows));
  // So that no thread waits for another's last block.
  while (parts * rows * columns % threads.count && rows < height / kOwnRows) ++rows;
  return {false, parts, rows, columns};
}

Buffer Matmul::pack(const Operand& right) const {
  const Index depth_blocks = ceil_div(right.depth(), kDepthBlock);
  const Index pieces = ceil_div(width, kSharedColumns / 2);
  Buffer packed(packed_size(right.depth(), width));
  threads.for_each(depth_blocks * pieces, [&](Index item) {
    const Range depths = part_of(right.depth(), depth_blocks, item / pieces);
    const Range columns = own_columns(pieces, item % pieces);
    right.from_line(columns.begin)
        .panels(depths, columns.size(), Packed(packed, width, columns.begin, false).at(depths));
  });
  return packed;
}

void Matmul::run() const {
  lhs.with_dim(!transposes_left, transposes_right ? weight.width : weight.height);
  Operand left({lhs, lhs.dim(0)}, !transposes_left), right(weight, transposes_right);
  Operand::pair_if_possible(left, right);
  const Grid blocks = grid();
  const Index size = height * width;
  const Buffer shared = blocks.shares_right ? pack(right) : Buffer();
  const Buffer sums(blocks.parts > 1 ? blocks.parts * size : 0);
  const Buffer thin_memory(packed_size(rank, width));
  const Panels thin_panels = burnjax::pack({thin_right, width}, rank, width, thin_memory);

  threads.for_each(blocks.parts * blocks.rows * blocks.columns, [&](Index item) {
    const Index part = item / blocks.rows / blocks.columns;
    const Range rows = part_of(ceil_div(height, kTileRows), blocks.rows, item % blocks.rows)
                           .times(kTileRows, height);
    const Range columns = own_columns(blocks.columns, item / blocks.rows % blocks.columns);
    const Range depths = part_of(left.depth(), blocks.parts, part);
    const Operand own = right.from_line(columns.begin).at_depths(depths);
    const Packed packed(shared, width, columns.begin, right.has_pairs());
    const FloatPointer whole = sums ? FloatPointer(sums + part * size) : y.at();
    const FloatPointer corner = whole + (rows.begin * width + columns.begin);
    write_rows(rows.size(), columns.size(), corner, width, nullptr, [&](Product to) {
      multiply_block(rows.size(), columns.size(), left.from_line(rows.begin).at_depths(depths),
                     shared ? packed : static_cast<const PanelSource&>(own), to);
      if (thin_left && part == 0) {  // While the block is still in the cache.
        multiply({rows.size(), columns.size(), rank}, Matrix{thin_left + rows.begin * rank, rank},
                 thin_panels.from_column(columns.begin), to, true);
      }
    });
  });
  if (blocks.parts == 1) return;
  threads.for_ranges(height, blocks.parts * width, [&](Range own) {
    y.at().visit([&](auto* to) {
      for_vectors(own.size() * width, [&](Index offset, auto lanes) {
        const Index at = own.begin * width + offset;
        Vec sum = lanes.load(sums + at);
        for (Index part = 1; part < blocks.parts; ++part)
          sum += lanes.load(sums + part * size + at);
        lanes.store(to + at, sum);
      });
    });
  });
}

const Register<Matmul> kMatmul("matmul");

}  // namespace
}  // namespace burnjax
