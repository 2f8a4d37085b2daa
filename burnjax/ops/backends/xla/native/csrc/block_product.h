// The product of two stored matrices on the calling thread, in blocks that stay in its caches.
#pragma once

#include "weight.h"

namespace burnjax {

// A packed block of the right operand stays in a thread's L2 cache, beside a block of the left one.
constexpr Index kOwnRows = 96, kOwnColumns = 256;

// A right operand that is packed a block at a time, or has been.
class PanelSource {
 public:
  // The first `columns` of some rows. If they need packing, that is into `to`.
  virtual Panels panels(Range depths, Index columns, float* to) const = 0;
  virtual void prefetch(Range, Range) const {}
  virtual bool is_packed() const { return false; }
};

// Some of a stored matrix or of its transpose. Its lines are a left operand's rows, or a right
// one's columns.
class Operand final : public PanelSource {
 public:
  Operand(const Weight& stored, bool is_depth_last)
      : stored_(stored),
        is_depth_last_(is_depth_last),
        depths_{0, is_depth_last ? stored.width : stored.height} {}

  // Has both count their depth in pairs, if the CPU's dot product of bfloat16 can take them.
  static void pair_if_possible(Operand& left, Operand& right);

  Index depth() const { return has_pairs_ ? ceil_div(depths_.size(), 2) : depths_.size(); }
  bool has_pairs() const { return has_pairs_; }
  bool is_depth_last() const { return is_depth_last_; }
  Operand paired(bool has_pairs) const;
  Operand from_line(Index line) const;
  Operand at_depths(Range depths) const;

  // `[lines, depths]` in floats or pairs: where it lies, or else in `copy`.
  Matrix read(Range lines, Range depths, float* copy) const;
  Index copy_size(Index lines, Index depth) const;

  Panels panels(Range depths, Index columns, float* to) const override;
  void prefetch(Range lines, Range depths) const override;

 private:
  Range stored_depths(Range depths) const;
  std::pair<Range, Range> stored_block(Range lines, Range depths) const;

  Weight stored_;
  bool is_depth_last_, has_pairs_ = false;
  Range depths_;  // As they are stored.
  Index line_ = 0;
};

// Some columns of a whole operand of `width`, packed in equal blocks of up to `kDepthBlock` rows.
class Packed final : public PanelSource {
 public:
  Packed(float* data, Index width, Index column, bool has_pairs)
      : data_(data), width_(width), column_(column), has_pairs_(has_pairs) {}

  float* at(Range depths) const {
    return data_ + packed_size(depths.begin, width_) + column_ * depths.size();
  }
  Panels panels(Range depths, Index, float*) const override {
    return {at(depths), kPanel, depths.size() * kPanel, has_pairs_};
  }
  bool is_packed() const override { return true; }

 private:
  float* data_;
  Index width_, column_;
  bool has_pairs_;
};

// Unless the right operand is packed, there are at most `kOwnColumns`.
void multiply_block(Index rows, Index columns, const Operand& left, const PanelSource& right,
                    Product result);

}  // namespace burnjax
