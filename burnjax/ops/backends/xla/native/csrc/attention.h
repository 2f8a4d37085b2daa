// The inputs with which every attention kernel begins.
#pragma once

#include "kernel.h"

namespace burnjax {

// The smallest range that holds both. Empty ones count for nothing.
inline Range hull(Range a, Range b) {
  if (a.size() <= 0 || b.size() <= 0) return a.size() > 0 ? a : b;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

// A query sees the keys from its `start` up to its `end`, less those that `mask` hides.
// Heads are numbered through the whole batch.
struct AttentionInputs : Call {
  Array<float> query = input("query").of_rank(4);
  Index batch = query.dim(0), heads = query.dim(1), queries = query.dim(2), width = query.dim(3);
  FloatArray all_keys = input("key").shaped({batch, kAny, kAny, width});
  Index key_heads = all_keys.dim(1), keys = all_keys.dim(2);
  FloatArray all_values = input("value").shaped({batch, key_heads, keys, kAny});
  Index value_width = all_values.dim(3), rows = batch * heads * queries;
  Array<bool> mask = input("mask", kOptional).broadcasts_to({batch, heads, queries, keys});
  Array<std::int32_t> start = input("start", kOptional).broadcasts_to({batch, 1, queries, 1});
  Array<std::int32_t> end = input("end", only_if(start)).like(start);

  // `Float` is what the kernel reads the keys and the values as.
  template <class Float = float>
  void check() const {
    all_keys.of_dtype(kDtype<Float>), all_values.of_dtype(kDtype<Float>);
    require(heads % key_heads == 0, "the heads of `key` to divide those of `query`");
  }

  Index group_size() const { return heads / key_heads; }
  template <class Float = float>
  const Float* key(Index key_head) const {
    return static_cast<const Float*>(all_keys.data) + key_head * keys * width;
  }
  template <class Float = float>
  const Float* value(Index key_head) const {
    return static_cast<const Float*>(all_values.data) + key_head * keys * value_width;
  }

  // It lies within the keys, whatever the arrays hold.
  Range keys_of(Index head, Index query) const {
    if (!start) return {0, keys};
    const Index rows = start.dims[0], columns = start.dims[2];
    const Index at = (rows == 1 ? 0 : head / heads * columns) + (columns == 1 ? 0 : query);
    const Index first = std::clamp<Index>(start[at], 0, keys);
    return {first, std::clamp<Index>(end[at], first, keys)};
  }

  // Those that any query sees. The others, such as the unused end of a KV cache, are never read.
  Range keys_of(Index head) const {
    Range all{0, 0};
    for (Index query = 0; query < queries; ++query) all = hull(all, keys_of(head, query));
    return all;
  }

  // The mask of one head, from some query on.
  struct Mask {
    const bool* data = nullptr;
    Index query_stride = 0, key_stride = 0;
    bool hides(Index query, Index key) const {
      return data[query * query_stride + key * key_stride];
    }
  };

  Mask mask_of(Index head, Index first_query) const {
    if (!mask) return {};
    const Index plane = head / heads % mask.dim(0) * mask.dim(1) + head % mask.dim(1);
    const Index query_stride = mask.dim(2) == 1 ? 0 : mask.dim(3);
    return {mask + plane * mask.dim(2) * mask.dim(3) + first_query * query_stride, query_stride,
            mask.dim(3) != 1};
  }
};

}  // namespace burnjax
