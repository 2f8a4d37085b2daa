// The loops of an LSTM and a GRU. Each thread owns some rows of the batch for all steps, so no step
// waits for another thread.
//
// The forward pass keeps what the backward pass multiplies by: a slope for each gate, and two more.
#include "kernel.h"
#include "product.h"

namespace burnjax {
namespace {

// One row of one step, in each of `[steps, batch, ...]`'s arrays.
struct Step {
  Index row;     // In the batch.
  Index cell;    // Through steps and batch.
  bool is_real;  // Otherwise it gives zeros, and leaves the state alone.
};

class Loop {
 public:
  const Index steps, batch, width;

  Loop(const Threads& threads, const Argument& sequence, const Array<float>& weight,
       const bool* is_real, bool reverse, bool is_backward)
      : steps(sequence.dim(0)),
        batch(sequence.dim(1)),
        width(weight.dim(0)),
        threads_(threads),
        is_real_(is_real),
        is_reversed_(reverse != is_backward),
        depth_(weight.dim(is_backward)),
        columns_(weight.dim(!is_backward)),
        memory_(packed_size(depth_, columns_)),
        weight_{memory_, kPanel, depth_ * kPanel} {
    const Matrix matrix{weight, weight.dim(1)};
    const Matrix right = is_backward ? matrix.transposed() : matrix;
    threads_.for_ranges(ceil_div(columns_, kPanel), depth_ * kPanel, [&](Range panels) {
      const Index first = panels.begin * kPanel;
      pack(right.from_depth(first), depth_, std::min(panels.end * kPanel, columns_) - first,
           memory_ + first * depth_);
    });
  }

  // Calls `update(step, product)` for each row, with the row's `hidden @ weight`.
  template <class Update>
  void forward(const float* projected, const float* hidden, Update update) const {
    for_own_rows([&](Range rows) {
      const Index stride = padded_stride(columns_);
      const Scratch products(rows.size() * stride);
      for (Index i = 0; i < steps; ++i) {
        prefetch_in_products(projected + step(i, rows.begin).cell * columns_,
                             rows.size() * columns_);
        multiply({rows.size(), columns_, depth_}, Matrix{hidden + rows.begin * width, width},
                 weight_, {products, stride});
        for (Index row = rows.begin; row < rows.end; ++row) {
          update(step(i, row), products + (row - rows.begin) * stride);
        }
      }
    });
  }

  // Calls `update(step)` for each real row, to write `dproducts` and leave in `dhidden` what does
  // not pass through the weight. Then adds what does. `update` reads `sequences`.
  template <class Update>
  void backward(std::array<const float*, 3> sequences, float* dproducts, float* dhidden,
                Update update) const {
    for_own_rows([&](Range rows) {
      const Index stride = padded_stride(width);
      const Scratch products(rows.size() * stride);
      for (Index i = 0; i < steps; ++i) {
        for (Index row = rows.begin; row < rows.end; ++row) {
          const Step at = step(i, row);
          if (!at.is_real) std::fill_n(dproducts + at.cell * depth_, depth_, 0.0f);
          update(at);
        }
        if (i + 1 < steps) {
          const Index next = step(i + 1, rows.begin).cell;
          prefetch_in_products(dproducts + next * depth_, rows.size() * depth_);
          for (const float* x : sequences)
            prefetch_in_products(x + next * width, rows.size() * width);
        }
        multiply({rows.size(), width, depth_},
                 Matrix{dproducts + step(i, rows.begin).cell * depth_, depth_}, weight_,
                 {products, stride});
        for (Index row = rows.begin; row < rows.end; ++row) {
          if (!step(i, row).is_real) continue;
          add_to(dhidden + row * width, products + (row - rows.begin) * stride, width);
        }
      }
    });
  }

 private:
  Step step(Index i, Index row) const {
    const Index cell = (is_reversed_ ? steps - 1 - i : i) * batch + row;
    return {row, cell, !is_real_ || is_real_[cell]};
  }

  // Rows share no sum, so this split may depend on the threads.
  void for_own_rows(const std::function<void(Range)>& work) const {
    const Index parts = std::min(batch, threads_.count);
    threads_.for_each(parts, [&](Index part) { work(part_of(batch, parts, part)); });
  }

  const Threads& threads_;
  const bool* is_real_;
  const bool is_reversed_;
  const Index depth_, columns_;
  const Buffer memory_;
  const Panels weight_;
};

// The arrays with which both forward kernels begin.
template <Index kGates>
struct Forward : Call {
  Array<float> projections = input("projected").of_rank(3);
  Index steps = projections.dim(0), batch = projections.dim(1), width = projections.dim(2) / kGates;
  Index columns = projections.shaped({steps, batch, kGates * width}).dim(2);
  Array<float> weight = input("weight").shaped({width, columns});
  Array<float> bias = input("bias").shaped({columns});
  Array<float> sequence = result("sequence").shaped({steps, batch, width});
  bool reverse = option("reverse", 0, 1);
};

// Likewise for the backward kernels.
template <Index kGates>
struct Backward : Call {
  Array<float> weight = input("weight");
  Array<bool> is_real = input("is_real", kOptional);
  Array<float> by_gate = input("by_gate").shaped({kAny, kAny, kGates, weight.dim(0)});
  Index steps = by_gate.dim(0), batch = by_gate.dim(1), width = by_gate.dim(3);
  bool reverse = option("reverse", 0, 1);

  Loop loop() const {
    weight.shaped({width, kGates * width});
    is_real.sized(steps * batch);
    return {threads, by_gate, weight, is_real, reverse, true};
  }
};

struct LstmForward : Forward<4> {
  Array<float> first_cells = input("cell").shaped({batch, width});
  Array<float> first_hiddens = input("hidden").shaped({batch, width});
  Array<bool> is_real = input("is_real", kOptional).sized(steps * batch);
  Array<float> cells = result("last_cell").like(first_cells);
  Array<float> hiddens = result("last_hidden").like(first_hiddens);
  Array<float> old_hiddens = result("old_hiddens", kOptional).like(sequence);
  Array<float> by_gates = result("by_gate", only_if(old_hiddens)).shaped({steps, batch, 4, width});
  Array<float> by_cell = result("by_cell", only_if(old_hiddens)).like(sequence);
  Array<float> by_old_cell = result("by_old_cell", only_if(old_hiddens)).like(sequence);
  void run() const;
};

void LstmForward::run() const {
  const Loop loop(threads, sequence, weight, is_real, reverse, false);
  copy(first_cells, batch * width, cells);
  copy(first_hiddens, batch * width, hiddens);
  loop.forward(projections, hiddens, [=](Step step, const float* product) {
    const Index at = step.cell * width;
    const float* projected = projections + 4 * at;
    float *cell = cells + step.row * width, *hidden = hiddens + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      auto gate = [&](Index number) {
        const Index k = number * width + j;
        return lanes.load(projected + k) + lanes.load(bias + k) + lanes.load(product + k);
      };
      const Vec i = sigmoid(gate(0)), f = sigmoid(gate(1)), o = sigmoid(gate(2)), g = tanh(gate(3));
      const Vec old_cell = lanes.load(cell + j), new_cell = f * old_cell + i * g;
      const Vec squashed = tanh(new_cell);
      if (old_hiddens) {
        float* by_gate = by_gates + 4 * at + j;
        lanes.store(old_hiddens + at + j, lanes.load(hidden + j));
        lanes.store(by_gate, g * i * (1 - i));
        lanes.store(by_gate + width, old_cell * f * (1 - f));
        lanes.store(by_gate + 2 * width, squashed * o * (1 - o));
        lanes.store(by_gate + 3 * width, i * (1 - g * g));
        lanes.store(by_cell + at + j, o * (1 - squashed * squashed));
        lanes.store(by_old_cell + at + j, f);
      }
      lanes.store(sequence + at + j, step.is_real ? o * squashed : Vec{});
      if (!step.is_real) return;
      lanes.store(cell + j, new_cell);
      lanes.store(hidden + j, o * squashed);
    });
  });
}

struct LstmBackward : Backward<4> {
  Array<float> by_cell = input("by_cell").shaped({steps, batch, width});
  Array<float> by_old_cell = input("by_old_cell").like(by_cell);
  Array<float> dsequence = input("dsequence").like(by_cell);
  Array<float> dlast_cells = input("dlast_cell").shaped({batch, width});
  Array<float> dlast_hiddens = input("dlast_hidden").shaped({batch, width});
  Array<float> dprojected = result("dprojected").like(by_gate);  // It may be the same memory.
  Array<float> dcells = result("dcell").like(dlast_cells);
  Array<float> dhiddens = result("dhidden").like(dlast_hiddens);
  void run() const;
};

void LstmBackward::run() const {
  copy(dlast_cells, batch * width, dcells);
  copy(dlast_hiddens, batch * width, dhiddens);
  loop().backward({by_cell, by_old_cell, dsequence}, dprojected, dhiddens, [=](Step step) {
    if (!step.is_real) return;
    const Index at = step.cell * width;
    float *dcell = dcells + step.row * width, *dhidden = dhiddens + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      const Vec dy = lanes.load(dhidden + j) + lanes.load(dsequence + at + j);
      const Vec dnew_cell = lanes.load(dcell + j) + dy * lanes.load(by_cell + at + j);
      UNROLL for (Index gate = 0; gate < 4; ++gate) {
        const Index k = 4 * at + gate * width + j;
        lanes.store(dprojected + k, (gate == 2 ? dy : dnew_cell) * lanes.load(by_gate + k));
      }
      lanes.store(dcell + j, dnew_cell * lanes.load(by_old_cell + at + j));
      lanes.store(dhidden + j, Vec{});
    });
  });
}

struct GruForward : Forward<3> {
  Array<float> first_hiddens = input("hidden").shaped({batch, width});
  Array<bool> is_real = input("is_real", kOptional).sized(steps * batch);
  Array<float> hiddens = result("last_hidden").like(first_hiddens);
  Array<float> old_hiddens = result("old_hiddens", kOptional).like(sequence);
  Array<float> by_gates = result("by_gate", only_if(old_hiddens)).shaped({steps, batch, 3, width});
  Array<float> by_news = result("by_new", only_if(old_hiddens)).like(sequence);
  Array<float> by_old_hidden = result("by_old_hidden", only_if(old_hiddens)).like(sequence);
  void run() const;
};

void GruForward::run() const {
  const Loop loop(threads, sequence, weight, is_real, reverse, false);
  copy(first_hiddens, batch * width, hiddens);
  loop.forward(projections, hiddens, [=](Step step, const float* product) {
    const Index at = step.cell * width;
    float* hidden = hiddens + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      auto from_input = [&](Index gate) {
        return lanes.load(projections + 3 * at + gate * width + j);
      };
      auto from_hidden = [&](Index gate) {
        return lanes.load(product + gate * width + j) + lanes.load(bias + gate * width + j);
      };
      const Vec z = sigmoid(from_input(0) + from_hidden(0));
      const Vec r = sigmoid(from_input(1) + from_hidden(1));
      const Vec recurrent = from_hidden(2), n = tanh(from_input(2) + r * recurrent);
      const Vec old = lanes.load(hidden + j), updated = (1 - z) * n + z * old;
      if (old_hiddens) {
        const Vec by_new = (1 - z) * (1 - n * n);
        float* by_gate = by_gates + 3 * at + j;
        lanes.store(old_hiddens + at + j, old);
        lanes.store(by_gate, (old - n) * z * (1 - z));
        lanes.store(by_gate + width, by_new * recurrent * r * (1 - r));
        lanes.store(by_gate + 2 * width, by_new * r);
        lanes.store(by_news + at + j, by_new);
        lanes.store(by_old_hidden + at + j, z);
      }
      lanes.store(sequence + at + j, step.is_real ? updated : Vec{});
      if (step.is_real) lanes.store(hidden + j, updated);
    });
  });
}

struct GruBackward : Backward<3> {
  Array<float> by_new = input("by_new").shaped({steps, batch, width});
  Array<float> by_old_hidden = input("by_old_hidden").like(by_new);
  Array<float> dsequence = input("dsequence").like(by_new);
  Array<float> dlast_hiddens = input("dlast_hidden").shaped({batch, width});
  Array<float> dproducts = result("dproducts").like(by_gate);  // It may be the same memory.
  Array<float> dprojected = result("dprojected").like(by_gate);
  Array<float> dhiddens = result("dhidden").like(dlast_hiddens);
  void run() const;
};

void GruBackward::run() const {
  copy(dlast_hiddens, batch * width, dhiddens);
  loop().backward({by_new, by_old_hidden, dsequence}, dproducts, dhiddens, [=](Step step) {
    const Index at = step.cell * width;
    if (!step.is_real) return void(std::fill_n(dprojected + 3 * at, 3 * width, 0.0f));
    float* dhidden = dhiddens + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      const Vec dy = lanes.load(dhidden + j) + lanes.load(dsequence + at + j);
      UNROLL for (Index gate = 0; gate < 3; ++gate) {
        const Index k = 3 * at + gate * width + j;
        const Vec dproduct = dy * lanes.load(by_gate + k);
        lanes.store(dproducts + k, dproduct);
        lanes.store(dprojected + k, gate == 2 ? dy * lanes.load(by_new + at + j) : dproduct);
      }
      lanes.store(dhidden + j, dy * lanes.load(by_old_hidden + at + j));
    });
  });
}

const Register<LstmForward> kLstmForward("lstm_fwd");
const Register<LstmBackward> kLstmBackward("lstm_bwd");
const Register<GruForward> kGruForward("gru_fwd");
const Register<GruBackward> kGruBackward("gru_bwd");

}  // namespace
}  // namespace burnjax
