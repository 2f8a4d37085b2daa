// The log-sum-exp of a linear layer's logits, with its gradients, a block of rows at a time.
//
// As in attention, the logits are `[classes, rows]`, so that the table is read where it lies.
#include "kernel.h"
#include "product.h"

namespace burnjax {
namespace {

constexpr Index kClasses = 72;   // In a chunk.
constexpr Index kMaxParts = 16;  // Of the classes, each with its own sum for `drows`.

// Not -inf, which a chunk of -inf would make NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct LinearLogSumExp : Call {
  Array<float> rows = input("rows").of_rank(2);
  Index count = rows.dim(0), features = rows.dim(1), block_size = option("block_size", 1);
  Array<float> table = input("table").shaped({kAny, features});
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
        table_(call.table),
        exponentials_(call.workspace),
        chunk_max_(chunks_ * width_),
        chunk_sum_(chunks_ * width_) {}

  // Each chunk's exponentials are relative to its own maximum, so one pass is enough.
  void find_stats() {
    const Buffer memory(packed_size(features_, width_));
    const Panels transposed = pack(hidden().transposed(), features_, rows_.size(), memory);
    call_.threads.for_ranges(chunks_, kClasses * width_, [&](Range own) {
      for (Index chunk = own.begin; chunk < own.end; ++chunk) {
        prefetch(table_, features_, chunk + 1);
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
    const float* cotangents = call_.cotangent + rows_.begin;
    const Buffer weighted(size * features_), memory(packed_size(size, features_));
    for (Index row = 0; row < size; ++row) {
      for_vectors(features_, [&](Index at, auto lanes) {
        lanes.store(weighted + row * features_ + at,
                    lanes.load(hidden().row(row) + at) * cotangents[row]);
      });
    }
    const Panels packed = pack({weighted, features_}, size, features_, memory);

    const Buffer sums(parts * sums_size);
    call_.threads.for_each(parts, [&](Index part) {
      const Scratch softmax(kClasses * stride);
      const Range own = part_of(chunks_, parts, part);
      for (Index chunk = own.begin; chunk < own.end; ++chunk) {
        const Range classes = block_of(classes_, kClasses, chunk);
        normalize(chunk, softmax, stride);
        if (rows_.begin > 0) prefetch(dtable, features_, chunk);
        prefetch(table_, features_, chunk + 1);
        prefetch(exponentials_, width_, chunk + 1);
        if (drows) {
          multiply({features_, width_, classes.size()},
                   Matrix{table_ + classes.begin * features_, 1, features_}, {softmax, stride},
                   {sums + part * sums_size, stride}, chunk > own.begin);
        }
        if (dtable) {
          multiply({classes.size(), features_, size}, Matrix{softmax, stride}, packed,
                   {dtable + classes.begin * features_, features_}, rows_.begin > 0);
        }
      }
    });
    if (!drows) return;
    call_.threads.for_ranges(features_, parts * width_, [&](Range own) {
      for (Index i = own.begin * stride; i < own.end * stride; i += stride) {
        for (Index part = 1; part < parts; ++part)
          add_to(sums + i, sums + part * sums_size + i, size);
      }
      transpose(sums + own.begin * stride, stride, own.size(), size,
                drows + rows_.begin * features_ + own.begin, features_);
    });
  }

 private:
  Matrix hidden() const { return {call_.rows + rows_.begin * features_, features_}; }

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
    multiply({classes.size(), width_, features_},
             Matrix{table_ + classes.begin * features_, features_}, transposed, {logits, stride});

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
      const Index label = std::clamp<Index>(call_.labels[row], 0, classes_ - 1);
      if (classes.begin <= label && label < classes.end) {
        call_.picked[row] = logits[(label - classes.begin) * stride + row - rows_.begin];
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

  // Writes a chunk's softmax, and adds it to the bias's gradient.
  void normalize(Index chunk, float* softmax, Index stride) {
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
    for (Index i = classes.begin; i < classes.end; ++i, softmax += stride) {
      Vec sum{};
      for (Index at = 0; at < width_; at += kLanes) {
        const Vec share = load(exponentials_ + i * width_ + at) * load(factors + at);
        store(softmax + at, share);
        sum += share * load(cotangents + at);
      }
      if (dbias) dbias[i] = (rows_.begin > 0 ? dbias[i] : 0) + sum_lanes(sum);
    }
  }

  const LinearLogSumExp& call_;
  const Range rows_;
  const Index classes_, features_, chunks_, width_;
  const float* table_;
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
