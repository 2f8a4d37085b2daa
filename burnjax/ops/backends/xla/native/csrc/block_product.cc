#include "block_product.h"

namespace burnjax {

void Operand::pair_if_possible(Operand& left, Operand& right) {
  auto can_pair = [](const Operand& x) {
    return x.stored_.bits == 16 && !(x.is_depth_last_ && x.stored_.width % 2);
  };
  left.has_pairs_ = right.has_pairs_ = kHasDotProducts && can_pair(left) && can_pair(right);
}

Operand Operand::paired(bool has_pairs) const {
  Operand same = *this;
  same.has_pairs_ = has_pairs;
  return same;
}

Operand Operand::from_line(Index line) const {
  Operand rest = *this;
  rest.line_ += line;
  return rest;
}

Operand Operand::at_depths(Range depths) const {
  Operand some = *this;
  some.depths_ = stored_depths(depths);
  return some;
}

Range Operand::stored_depths(Range depths) const {
  const Range own = depths.times(has_pairs_ ? 2 : 1, depths_.size());
  return {depths_.begin + own.begin, depths_.begin + own.end};
}

std::pair<Range, Range> Operand::stored_block(Range lines, Range depths) const {
  lines = {line_ + lines.begin, line_ + lines.end}, depths = stored_depths(depths);
  return is_depth_last_ ? std::pair{lines, depths} : std::pair{depths, lines};
}

Index Operand::copy_size(Index lines, Index depth) const {
  return is_depth_last_ ? stored_.copy_size(lines, depth) : stored_.copy_size(depth, lines);
}

Matrix Operand::read(Range lines, Range depths, float* copy) const {
  const auto [down, across] = stored_block(lines, depths);
  if (!has_pairs_) {
    const Matrix floats = stored_.read(down, across, copy);
    return is_depth_last_ ? floats : floats.transposed();
  }
  const Index width = stored_.width, stride = copy_size(lines.size(), 1);
  const Bfloat16* from = reinterpret_cast<const Bfloat16*>(stored_.row(down.begin)) + across.begin;
  if (is_depth_last_) return {reinterpret_cast<const float*>(from), width / 2};
  for (Index k = 0; k < down.size(); k += 2, from += 2 * width) {
    pair(from, k + 1 < down.size() ? from + width : nullptr, lines.size(), copy + k / 2 * stride);
  }
  return {copy, 1, stride};
}

Panels Operand::panels(Range depths, Index columns, float* to) const {
  // A transposed one is widened a panel at a time, which stays in the L1 cache.
  const Index step = is_depth_last_ ? kPanel : columns;
  for (Index j = 0; j < columns; j += step) {
    const Index count = std::min(step, columns - j);
    const Scratch copy(copy_size(count, depths.size()));
    pack(read({j, j + count}, depths, copy).transposed(), depths.size(), count,
         to + j * depths.size());
  }
  return {to, kPanel, depths.size() * kPanel, has_pairs_};
}

void Operand::prefetch(Range lines, Range depths) const {
  const auto [down, across] = stored_block(lines, depths);
  stored_.prefetch(down, across);
}

void multiply_block(Index height, Index width, const Operand& left, const PanelSource& right,
                    Product result) {
  constexpr Index kStride = padded_stride(kDepthBlock);
  const Scratch copy(left.copy_size(kOwnRows, kDepthBlock)), row_major(kOwnRows * kStride);
  const Scratch packed(right.is_packed() ? 0 : packed_size(kDepthBlock, kOwnColumns));
  // Beside a thread's own packed block, a transposed left one and its copy must fit in the cache.
  const Index max_depth = right.is_packed() || left.is_depth_last() ? kDepthBlock : kDepthBlock / 2;
  const Index depth_blocks = ceil_div(left.depth(), max_depth);
  const Index row_blocks = ceil_div(height, kOwnRows);
  Panels panels{};
  auto blocks_of = [&](Index step) {
    return std::pair{block_of(height, kOwnRows, step % row_blocks),
                     part_of(left.depth(), depth_blocks, step / row_blocks)};
  };
  for (Index step = 0; step < depth_blocks * row_blocks; ++step) {
    const auto [rows, depths] = blocks_of(step);
    if (rows.begin == 0) panels = right.panels(depths, width, packed);
    Matrix block = left.read(rows, depths, copy);
    if (block.depth_stride != 1) {  // Read across its rows, it would crowd the L1 cache.
      transpose_matrix(block.data, block.depth_stride, depths.size(), rows.size(), row_major,
                       kStride);
      block = {row_major, kStride};
    }
    if (step + 1 < depth_blocks * row_blocks) {
      const auto [next_rows, next_depths] = blocks_of(step + 1);
      left.prefetch(next_rows, next_depths);
    }
    if (const Index next = step / row_blocks + 1; next < depth_blocks) {  // A share in each step.
      const Range all = part_of(left.depth(), depth_blocks, next);
      const Range share = part_of(all.size(), row_blocks, step % row_blocks);
      right.prefetch({0, width}, {all.begin + share.begin, all.begin + share.end});
    }
    multiply({rows.size(), width, depths.size()}, block, panels,
             {result.row(rows.begin), result.row_stride}, depths.begin > 0);
  }
}

}  // namespace burnjax
