// The log-sum-exp of a linear layer's logits, with its gradients, a block of rows at a time.
//
// As in attention, the logits are `[classes, rows]`, so that the table is read where it lies.
// For the dot product of bfloat16, the softmax is rounded, but never a label's share of it: the
// caller subtracts 1 from that, which may leave less than the rounding took.
#include <cmath>

#include "block_product.h"

namespace burnjax {
namespace {

constexpr Index kClasses = 72;   // In a chunk.
constexpr Index kMaxParts = 16;  // Of the classes, each with its own sum for `drows`.

// Not -inf, which a chunk of -inf would make NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct LinearLogSumExp : Call {
  FloatArray rows = input("rows").of_rank(2);
  Index count = rows.dim(0), features = rows.dim(1), block_size = option("block_size", 1);
  FloatArray table = input("table").shaped({kAny, features}).of_dtype(rows.dtype);
  Index classes = table.dim(0);
  Array<float> bias = input("bias", kOptional).shaped({classes});
  Array<std::int32_t> labels = input("labels").sized(count);
  Array<float> cotangent = input("cotangent").sized(count);
  Array<float> row_max = result("row_max").like(labels), row_sum = result("row_sum").like(labels);
  Array<float> picked = result("picked").like(labels);
  Array<float> drows = result("drows", kOptional).like(rows);
  Array<float> dtable = result("dtable", kOptional).like(table);
  Array<float> dbias = result("dbias", kOptional).shaped({classes});
  Array<float> workspace = result("workspace", only_if(drows || dtable || dbias))
                               .shaped({classes, round_up(block_size, kCacheLine)});
  void run() const;
};

class RowBlock {
 public:
  RowBlock(const LinearLogSumExp& call, Range rows)
      : call_(call),
        rows_(rows),
        classes_(call.classes),
        features_(call.features),
        chunks_(ceil_div(classes_, kClasses)),
        width_(round_up(rows.size(), kLanes)),
        has_pairs_(kHasDotProducts && call.table.is_bfloat16() && features_ % 2 == 0),
        table_(call.table, classes_),
        hidden_(rows.size() * features_),
        labels_(width_, -1),
        exponentials_(call.workspace),
        chunk_max_(chunks_ * width_),
        chunk_sum_(chunks_ * width_) {
    convert(call.rows.at(rows.begin * features_), rows.size() * features_, hidden_.get());
    for (Index i = 0; i < rows.size(); ++i) {
      labels_[i] = std::clamp<Index>(call.labels[rows.begin + i], 0, classes_ - 1);
    }
  }

  // Each chunk's exponentials are relative to its own maximum, so one pass is enough.
  void find_stats() {
    const Buffer memory(packed_size(features_, width_));
    const Panels transposed =
        right(pack(hidden().transposed(), features_, rows_.size(), memory), features_, width_);
    call_.threads.for_ranges(chunks_, kClasses * width_, [&](Range own) {
      for (Index chunk = own.begin; chunk < own.end; ++chunk) {
        prefetch_table(chunk + 1);
        prefetch(exponentials_, width_, chunk);
        exponentiate(chunk, transposed);
      }
    });
    for_vectors(rows_.size(), [&](Index at, auto lanes) {
      Vec top = splat(kLowest), sum{};
      for (Index i = at; i < chunks_ * width_; i += width_) top = max(load(chunk_max_ + i), top);
      for (Index i = at; i < chunks_ * width_; i += width_) {
        sum += load(chunk_sum_ + i) * exp(load(chunk_max_ + i) - top);
      }
      lanes.store(call_.row_max + rows_.begin + at, top);
      lanes.store(call_.row_sum + rows_.begin + at, sum);
    });
  }

  void add_gradients() {
    float *drows = call_.drows, *dtable = call_.dtable;
    const Index size = rows_.size(), parts = std::min(kMaxParts, chunks_);
    const Index stride = padded_stride(width_), sums_size = drows ? features_ * stride : 0;
    const Buffer memory(packed_size(size, features_));
    const Panels packed = right(pack(hidden(), size, features_, memory), size, features_);

    const Buffer sums(parts * sums_size);
    call_.threads.for_each(parts, [&](Index part) {
      const Scratch softmax(kClasses * stride), weighted(kClasses * stride);
      const Range own = part_of(chunks_, parts, part);
      for (Index chunk = own.begin; chunk < own.end; ++chunk) {
        const Range classes = block_of(classes_, kClasses, chunk);
        normalize(chunk, softmax, weighted, stride);
        if (rows_.begin > 0) prefetch(dtable, features_, chunk);
        prefetch_table(chunk + 1);
        prefetch(exponentials_, width_, chunk + 1);
        if (drows) {
          const Operand transposed = Operand(table_, false).at_depths(classes).paired(has_pairs_);
          const Scratch copy(transposed.copy_size(features_, kClasses));
          multiply({features_, width_, transposed.depth()},
                   transposed.read({0, features_}, {0, transposed.depth()}, copy),
                   right({softmax, stride}, classes.size(), width_),
                   {sums + part * sums_size, stride}, chunk > own.begin);
        }
        if (dtable) {
          multiply({classes.size(), features_, ceil_div(size, 1 + has_pairs_)},
                   Matrix{weighted, stride}, packed,
                   {dtable + classes.begin * features_, features_}, rows_.begin > 0);
        }
      }
    });
    if (drows) write_drows(sums, parts, stride);
    if (has_pairs_) add_labels_shares();
  }

 private:
  Matrix hidden() const { return {hidden_, features_}; }
  Index label(Index row) const { return labels_[row - rows_.begin]; }

  Panels right(Panels panels, Index depth, Index columns) const {
    return has_pairs_ ? pair_rows(panels, depth, columns) : panels;
  }

  void write_drows(float* sums, Index parts, Index stride) const {
    const Index size = rows_.size(), sums_size = features_ * stride;
    call_.threads.for_ranges(features_, parts * width_, [&](Range own) {
      for (Index i = own.begin * stride; i < own.end * stride; i += stride) {
        for (Index part = 1; part < parts; ++part)
          add_to(sums + i, sums + part * sums_size + i, size);
      }
      transpose(sums + own.begin * stride, stride, own.size(), size,
                call_.drows + rows_.begin * features_ + own.begin, features_);
    });
  }

  void add_labels_shares() const {
    for (Index row = rows_.begin; row < rows_.end; ++row) {
      const float share = std::exp(call_.picked[row] - call_.row_max[row]) / call_.row_sum[row];
      auto add = [&](float* total, Index to, const FloatArray& values, Index from, float factor) {
        if (!total) return;
        for_vectors(features_, [&](Index at, auto lanes) {
          const Vec value = lanes.load(values.at(from * features_).as<Bfloat16>() + at);
          float* sum = total + to * features_ + at;
          lanes.store(sum, lanes.load(sum) + factor * value);
        });
      };
      add(call_.drows, row, call_.table, label(row), share);
      add(call_.dtable, label(row), call_.rows, row, share * call_.cotangent[row]);
    }
  }

  void prefetch_table(Index chunk) const {
    if (chunk < chunks_) table_.prefetch(block_of(classes_, kClasses, chunk), {0, features_});
  }

  void prefetch(const float* by_class, Index size, Index chunk) const {
    if (!by_class || chunk == chunks_) return;
    const Range classes = block_of(classes_, kClasses, chunk);
    prefetch_in_products(by_class + classes.begin * size, classes.size() * size);
  }

  void exponentiate(Index chunk, Panels transposed) {
    const Range classes = block_of(classes_, kClasses, chunk);
    const Index stride = padded_stride(width_);
    const Scratch memory(kClasses * stride);
    float* const logits = memory;
    const Operand table = Operand(table_, true).paired(has_pairs_);
    const Scratch copy(table.copy_size(kClasses, features_));
    multiply({classes.size(), width_, table.depth()}, table.read(classes, {0, table.depth()}, copy),
             transposed, {logits, stride});

    float* top = chunk_max_ + chunk * width_;
    float* sum = chunk_sum_ + chunk * width_;
    std::fill_n(top, width_, kLowest);
    std::fill_n(sum, width_, 0.0f);
    const float* bias = call_.bias;
    for (Index i = 0; i < classes.size(); ++i) {
      float* row = logits + i * stride;
      for (Index at = 0; at < width_; at += kLanes) {
        if (bias) store(row + at, load(row + at) + bias[classes.begin + i]);
        store(top + at, max(load(row + at), load(top + at)));
      }
    }
    for (Index row = rows_.begin; row < rows_.end; ++row) {
      if (const Index i = label(row) - classes.begin; 0 <= i && i < classes.size()) {
        call_.picked[row] = logits[i * stride + row - rows_.begin];
      }
    }
    for (Index i = 0; i < classes.size(); ++i) {
      float* to = exponentials_ ? exponentials_ + (classes.begin + i) * width_ : logits;
      for (Index at = 0; at < width_; at += kLanes) {
        const Vec weight = exp(load(logits + i * stride + at) - load(top + at));
        store(sum + at, load(sum + at) + weight);
        store(to + at, weight);
      }
    }
  }

  // Writes a chunk's softmax, and that times the cotangents, which it adds to the bias's gradient.
  void normalize(Index chunk, float* softmax, float* weighted, Index stride) {
    const Range classes = block_of(classes_, kClasses, chunk);
    const Scratch memory(2 * width_);
    float *const factors = memory, *const cotangents = factors + width_;
    for_vectors(rows_.size(), [&](Index at, auto lanes) {
      const Index row = rows_.begin + at;
      const Vec shift = load(chunk_max_ + chunk * width_ + at) - lanes.load(call_.row_max + row);
      store(factors + at, lanes.keep(exp(shift) / lanes.load(call_.row_sum + row)));
      store(cotangents + at, lanes.load(call_.cotangent + row));
    });
    float* dbias = call_.dbias;
    for (Index i = classes.begin; i < classes.end; ++i, softmax += stride, weighted += stride) {
      Vec sum{};
      for (Index at = 0; at < width_; at += kLanes) {
        const Vec share = load(exponentials_ + i * width_ + at) * load(factors + at);
        const Vec product = share * load(cotangents + at);
        sum += product;
        if (has_pairs_) {
          const Ints is_label = load<Ints>(&labels_[at]) == std::int32_t(i);
          store(softmax + at, is_label ? Vec{} : share);
          store(reinterpret_cast<Bfloat16*>(weighted) + at, narrow(is_label ? Vec{} : product));
        } else {
          store(softmax + at, share), store(weighted + at, product);
        }
      }
      if (dbias) dbias[i] = (rows_.begin > 0 ? dbias[i] : 0) + sum_lanes(sum);
    }
  }

  const LinearLogSumExp& call_;
  const Range rows_;
  const Index classes_, features_, chunks_, width_;
  const bool has_pairs_;
  const Weight table_;
  const Buffer hidden_;
  std::vector<std::int32_t> labels_;
  float* exponentials_;
  const Buffer chunk_max_, chunk_sum_;
};

void LinearLogSumExp::run() const {
  for (Index i = 0; i < ceil_div(count, block_size); ++i) {
    RowBlock block(*this, block_of(count, block_size, i));
    block.find_stats();
    if (workspace) block.add_gradients();
  }
}

const Register<LinearLogSumExp> kLinearLogSumExp("linear_logsumexp");

}  // namespace
}  // namespace burnjax
