// Flash attention: a block of queries meets a block of keys at a time, and no scores are stored.
//
// A block of scores is `[keys, queries]`. So the softmax runs down whole vectors, keys and values
// are read where they lie, and a head of any width wastes no lanes. A block of queries meets only
// the keys within its ranges, so a window or packed documents cost only what they leave visible.
//
// Outputs and gradients are `[batch, steps, heads, width]`, as the layers around want them.
#include "attention.h"

#include "product.h"

namespace burnjax {
namespace {

constexpr Index kQueries = 64, kKeys = 96;  // In a block.
constexpr Index kStride = padded_stride(kQueries);

// What both passes take.
struct Attention : AttentionInputs {
  // For dropout.
  Array<std::uint32_t> query_hash = input("query_hash", kOptional).sized(rows);
  Array<std::uint32_t> key_hash = input("key_hash", only_if(query_hash)).sized(keys);
  Array<float> prob = input("prob", only_if(query_hash)).sized(1);

  Index query_blocks() const { return ceil_div(queries, kQueries); }
  Range query_block(Index i) const {
    return part_of(ceil_div(queries, kPanel), query_blocks(), i).times(kPanel, queries);
  }

  void prefetch(Index key_head) const {
    if (key_head == batch * key_heads) return;
    prefetch_in_products(key(key_head), keys * width);
    prefetch_in_products(value(key_head), keys * value_width);
    prefetch_in_products(query + key_head * group_size() * queries * width, queries * width);
  }

  // Hidden keys are skipped only where all is finite, since 0 times a NaN should give a NaN.
  std::vector<char> finite_heads() const {
    std::vector<char> is_finite(batch * key_heads, true);
    if (!mask && !start) return is_finite;
    threads.for_ranges(is_finite.size(), keys * (width + value_width), [&](Range range) {
      for (Index key_head = range.begin; key_head < range.end; ++key_head) {
        const Range seen = keys_of(key_head * group_size());
        FiniteCheck check;
        check.see(key(key_head) + seen.begin * width, seen.size() * width);
        check.see(value(key_head) + seen.begin * value_width, seen.size() * value_width);
        is_finite[key_head] = check.passed();
      }
    });
    return is_finite;
  }
};

struct Forward : Attention {
  Array<float> y = result("y").shaped({batch, queries, heads, value_width});
  Array<float> row_max = result("row_max").sized(rows), row_sum = result("row_sum").sized(rows);
  bool is_quiet = option("is_quiet", 0, 1);
  void run() const;
};

struct Backward : Attention {
  Array<float> y = input("y").shaped({batch, queries, heads, value_width});
  Array<float> row_max = input("row_max").sized(rows), row_sum = input("row_sum").sized(rows);
  Array<float> dy = input("dy").like(y);
  Array<float> dquery = result("dquery").shaped({batch, queries, heads, width});
  Array<float> dkey = result("dkey").shaped({batch, keys, key_heads, width});
  Array<float> dvalue = result("dvalue").shaped({batch, keys, key_heads, value_width});
  void run() const;
};

// Some queries of one head, and what hides keys from them.
class QueryBlock {
 public:
  const Index size, first_row;  // Rows are numbered through `[batch, heads, queries]`.
  const Index output_row;       // And here through `[batch, queries, heads]`.
  const Matrix query;

  QueryBlock(const Attention& all, Index head, Range rows)
      : size(rows.size()),
        first_row(head * all.queries + rows.begin),
        output_row((head / all.heads * all.queries + rows.begin) * all.heads + head % all.heads),
        query{all.query + first_row * all.width, all.width},
        all_(all),
        key_(all.key(head / all.group_size())),
        memory_(packed_size(all.width, kQueries)),
        transposed_(pack(query.transposed(), all.width, size, memory_)),
        mask_(all.mask_of(head, rows.begin)),
        seen_by_all_{0, all.keys} {
    for (Index i = 0; i < size; ++i) {
      const Range own = all.keys_of(head, rows.begin + i);
      start_[i] = own.begin;
      end_[i] = own.end;
      seen_by_any_ = hull(seen_by_any_, own);
      seen_by_all_ = {std::max(seen_by_all_.begin, own.begin), std::min(seen_by_all_.end, own.end)};
    }
    if (const std::uint32_t* hashes = all.query_hash) {
      std::copy_n(hashes + first_row, size, query_hash_);
      key_hash_ = all.key_hash;
      prob_ = *all.prob;
    }
  }

  // Calls `body(keys)` for blocks of keys, with `scores` filled in.
  template <class Body>
  void for_key_blocks(bool skips_hidden, float* scores, Body body) const {
    const Range seen = skips_hidden ? seen_by_any_ : Range{0, all_.keys};
    const Index blocks = ceil_div(seen.size(), kKeys), tiles = ceil_div(seen.size(), kTileRows);
    for (Index block = 0; block < blocks; ++block) {
      const Range part = part_of(tiles, blocks, block).times(kTileRows, seen.size());
      Range keys{seen.begin + part.begin, seen.begin + part.end};
      if (skips_hidden && mask_.data) {
        while (keys.size() && is_hidden_from_all(keys.end - 1)) --keys.end;
        while (keys.size() && is_hidden_from_all(keys.begin)) ++keys.begin;
        if (!keys.size()) continue;
      }
      multiply({keys.size(), padded_size(), all_.width},
               Matrix{key_ + keys.begin * all_.width, all_.width}, transposed_, {scores, kStride});
      hide(keys, scores);
      body(keys);
    }
  }

  // The lanes past `size` hold finite scores of no query.
  Index padded_size() const { return round_up(size, kLanes); }

  bool has_dropout() const { return key_hash_; }
  float dropout_scale() const { return prob_ < 1 ? 1 / (1 - prob_) : 1; }

  // The last step of `drop_by_row`'s hash.
  INLINE Ints is_kept(Index key, Index first_query) const {
    Bits bits = load<Bits>(query_hash_ + first_query) + key_hash_[key];
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
    return __builtin_convertvector(Ints((bits ^ (bits >> 16)) >> 8), Vec) >= prob_ * 0x1p24f;
  }

 private:
  bool is_hidden_from_all(Index key) const {
    for (Index query = 0; query < (mask_.query_stride ? size : 1); ++query) {
      if (!mask_.hides(query, key)) return false;
    }
    return true;
  }

  void hide(Range keys, float* scores) const {
    for (Index key = keys.begin; key < keys.end; ++key, scores += kStride) {
      if (mask_.query_stride) {
        for (Index query = 0; query < size; ++query) {
          scores[query] = mask_.hides(query, key) ? -kInfinity : scores[query];
        }
      } else if (mask_.data && mask_.hides(0, key)) {
        std::fill_n(scores, size, -kInfinity);
      }
      if (key >= seen_by_all_.begin && key < seen_by_all_.end) continue;
      for (Index at = 0; at < size; at += kLanes) {
        const std::int32_t number = key;
        const Ints is_seen = (load<Ints>(start_ + at) <= number) & (load<Ints>(end_ + at) > number);
        store(scores + at, is_seen ? load(scores + at) : splat(-kInfinity));
      }
    }
  }

  const Attention& all_;
  const float* key_;
  const Scratch memory_;
  const Panels transposed_;
  const Attention::Mask mask_;
  std::int32_t start_[kQueries] = {}, end_[kQueries] = {};
  Range seen_by_any_{0, 0}, seen_by_all_;
  std::uint32_t query_hash_[kQueries] = {};
  const std::uint32_t* key_hash_ = nullptr;
  float prob_ = 0;
};

INLINE Vec zero_if_none(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

void attend(const Forward& all, const QueryBlock& block, const float* value, bool skips_hidden) {
  const bool is_quiet = all.is_quiet;
  const Index width = all.value_width;
  const Scratch scores_memory(kKeys * kStride), context_memory(width * kStride);
  float *const scores = scores_memory, *const context = context_memory;  // `[width, queries]`
  alignas(64) float row_max[kQueries], row_sum[kQueries];
  // The quiet softmax has one more key, whose score is 0.
  std::fill_n(row_max, kQueries, is_quiet ? 0 : -kInfinity);
  std::fill_n(row_sum, kQueries, is_quiet ? 1 : 0);
  std::fill_n(context, width * kStride, 0.0f);

  block.for_key_blocks(skips_hidden, scores, [&](Range keys) {
    for_vector_runs(block.padded_size(), [&](Index first, auto, auto count) {
      Vec top[count], sums[count] = {};
      for (Index v = 0; v < count; ++v) top[v] = load(row_max + first + v * kLanes);
      for (Index key = 0; key < keys.size(); ++key) {
        for (Index v = 0; v < count; ++v) {
          top[v] = max(load(scores + key * kStride + first + v * kLanes), top[v]);
        }
      }
      for (Index v = 0; v < count; ++v) {
        const Index at = first + v * kLanes;
        const Vec shift = zero_if_none(top[v]), decay = exp(load(row_max + at) - shift);
        for (Index key = 0; key < keys.size(); ++key) {
          float* score = scores + key * kStride + at;
          const Vec weight = exp(load(score) - shift);
          sums[v] += weight;
          store(score, !block.has_dropout()                  ? weight
                       : block.is_kept(keys.begin + key, at) ? weight
                                                             : Vec{});
        }
        store(row_max + at, top[v]);
        store(row_sum + at, load(row_sum + at) * decay + sums[v]);
        for (Index i = 0; i < width; ++i) {
          store(context + i * kStride + at, load(context + i * kStride + at) * decay);
        }
      }
    });
    multiply({width, block.padded_size(), keys.size()},
             Matrix{value + keys.begin * width, 1, width}, {scores, kStride}, {context, kStride},
             true);
  });

  for_vectors(block.size, [&](Index at, auto lanes) {
    const Vec sum = load(row_sum + at) == 0 ? splat(1) : load(row_sum + at);
    const Vec factor = block.dropout_scale() / sum;
    for (Index i = 0; i < width; ++i) {
      store(context + i * kStride + at, load(context + i * kStride + at) * factor);
    }
    lanes.store(all.row_max + block.first_row + at, zero_if_none(load(row_max + at)));
    lanes.store(all.row_sum + block.first_row + at, sum);
  });
  transpose(context, kStride, width, block.size, all.y + block.output_row * width,
            all.heads * width);
}

// Writes the block's `dquery`, and adds to the key head's `dkey` and `dvalue`.
void attend_backward(const Backward& all, const QueryBlock& block, Index key_head, bool is_finite,
                     float* dkey, float* dvalue) {
  const Index width = all.width, value_width = all.value_width, size = block.size;
  const float* y = all.y + block.output_row * value_width;
  const Matrix dy{all.dy + block.output_row * value_width, all.heads * value_width};
  alignas(64) float row_max[kQueries] = {}, factor[kQueries] = {}, delta[kQueries] = {};
  FiniteCheck check;
  check.see(block.query.data, size * width);
  for (Index i = 0; i < size; ++i) {
    // The softmax's rule needs the sum of weight * dweight, which equals y · dy.
    Vec products{};
    for_vectors(value_width, [&](Index at, auto lanes) {
      products += lanes.load(y + i * dy.row_stride + at) * lanes.load(dy.row(i) + at);
    });
    check.see(products);
    delta[i] = sum_lanes(products);
    row_max[i] = all.row_max[block.first_row + i];
    factor[i] = 1 / all.row_sum[block.first_row + i];
  }

  const Scratch query_memory(packed_size(kQueries, width));
  const Scratch dy_memory(packed_size(kQueries, value_width));
  const Scratch transposed_memory(packed_size(value_width, kQueries));
  const Panels packed_query = pack(block.query, size, width, query_memory);
  const Panels packed_dy = pack(dy, size, value_width, dy_memory);
  const Panels transposed_dy = pack(dy.transposed(), value_width, size, transposed_memory);
  const Scratch memory((2 * kKeys + width) * kStride);
  float *const scores = memory, *const dscores = scores + kKeys * kStride;
  float* const dquery = dscores + kKeys * kStride;  // `[width, queries]`
  std::fill_n(dquery, width * kStride, 0.0f);
  // The next block's rows, which follow these.
  const Index ahead =
      std::min(kQueries, all.batch * all.queries - block.output_row / all.heads - size);
  for (const float* rows : {y, dy.data}) {
    if (ahead) prefetch_in_products(rows + size * dy.row_stride, value_width, ahead, dy.row_stride);
  }

  block.for_key_blocks(is_finite && check.passed(), scores, [&](Range keys) {
    multiply({keys.size(), block.padded_size(), value_width},
             Matrix{all.value(key_head) + keys.begin * value_width, value_width}, transposed_dy,
             {dscores, kStride});
    const float scale = block.dropout_scale();
    for (Index at = 0; at < size; at += kLanes) {
      const Vec shift = load(row_max + at), divisor = load(factor + at), mean = load(delta + at);
      for (Index key = 0; key < keys.size(); ++key) {
        const Index cell = key * kStride + at;
        const Vec weight = exp(load(scores + cell) - shift) * divisor;
        Vec used = weight, dweight = load(dscores + cell);
        if (block.has_dropout()) {
          const Ints is_kept = block.is_kept(keys.begin + key, at);
          used = is_kept ? used * scale : Vec{};
          dweight = is_kept ? dweight * scale : Vec{};
        }
        store(scores + cell, used);
        store(dscores + cell, weight * (dweight - mean));
      }
    }
    const Index key_stride = round_up(width, kLanes), value_stride = round_up(value_width, kLanes);
    multiply({keys.size(), value_stride, size}, Matrix{scores, kStride}, packed_dy,
             {dvalue + keys.begin * value_stride, value_stride}, true);
    multiply({keys.size(), key_stride, size}, Matrix{dscores, kStride}, packed_query,
             {dkey + keys.begin * key_stride, key_stride}, true);
    multiply({width, block.padded_size(), keys.size()},
             Matrix{all.key(key_head) + keys.begin * width, 1, width}, {dscores, kStride},
             {dquery, kStride}, true);
  });
  transpose(dquery, kStride, width, size, all.dquery + block.output_row * width, all.heads * width);
}

void Forward::run() const {
  check();
  const auto& all = *this;
  const std::vector<char> is_finite = all.finite_heads();
  const Index blocks = all.query_blocks();
  threads.for_ranges(all.batch * all.heads * blocks, all.keys * kQueries, [&](Range items) {
    for (Index item = items.begin; item < items.end; ++item) {
      const Index head = item / blocks, key_head = head / all.group_size();
      // Late queries see the most keys, so they go first.
      const QueryBlock block(all, head, all.query_block(blocks - 1 - item % blocks));
      if (item % blocks == blocks - 1) all.prefetch(key_head + 1);
      attend(all, block, all.value(key_head), is_finite[key_head]);
    }
  });
}

void Backward::run() const {
  constexpr Index kMinItems = 16;
  check();
  const auto& all = *this;
  const std::vector<char> is_finite = all.finite_heads();
  const Index key_heads = all.batch * all.key_heads, blocks = all.group_size() * all.query_blocks();
  const Index key_stride = round_up(all.width, kLanes);
  const Index value_stride = round_up(all.value_width, kLanes);
  const Index sums_size = all.keys * (key_stride + value_stride);

  auto sum_blocks = [&](Index key_head, Index first, Index step, float* sums) {
    std::fill_n(sums, sums_size, 0.0f);
    for (Index i = first; i < blocks; i += step) {
      const QueryBlock block(all, key_head * all.group_size() + i / all.query_blocks(),
                             all.query_block(i % all.query_blocks()));
      if (i + step >= blocks && step == 1) all.prefetch(key_head + 1);
      attend_backward(all, block, key_head, is_finite[key_head], sums,
                      sums + all.keys * key_stride);
    }
  };
  auto write = [&](Index key_head, const float* sums) {
    Index row = key_head / all.key_heads * all.keys * all.key_heads + key_head % all.key_heads;
    for (Index key = 0; key < all.keys; ++key, row += all.key_heads) {
      copy(sums + key * key_stride, all.width, all.dkey + row * all.width);
      copy(sums + all.keys * key_stride + key * value_stride, all.value_width,
           all.dvalue + row * all.value_width);
    }
  };

  // With few key heads, each one's queries are summed in parts.
  const Index parts = std::clamp<Index>(blocks / 4, 1, ceil_div(kMinItems, key_heads));
  if (parts == 1) {
    return threads.for_ranges(key_heads, all.keys * all.queries, [&](Range own) {
      const Scratch sums(sums_size);
      for (Index key_head = own.begin; key_head < own.end; ++key_head) {
        sum_blocks(key_head, 0, 1, sums);
        write(key_head, sums);
      }
    });
  }
  const Buffer sums(key_heads * parts * sums_size);
  threads.for_each(key_heads * parts, [&](Index item) {
    sum_blocks(item / parts, item % parts, parts, sums + item * sums_size);
  });
  threads.for_each(key_heads, [&](Index key_head) {
    float* total = sums + key_head * parts * sums_size;
    for (Index part = 1; part < parts; ++part) add_to(total, total + part * sums_size, sums_size);
    write(key_head, total);
  });
}

const Register<Forward> kForward("attention_fwd");
const Register<Backward> kBackward("attention_bwd");

}  // namespace
}  // namespace burnjax
