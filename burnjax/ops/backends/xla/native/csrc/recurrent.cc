// The loops of an LSTM and a GRU. Each thread owns some rows of the batch for all steps, so no step
// waits for another thread. The one option says whether the last step is read first.
//
// The forward pass keeps what the backward pass multiplies by: a slope for each gate, and two more.
#include "product.h"
#include "runtime.h"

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

  Loop(const Call& call, const Array& sequence, const Array& weight, const Array& is_real,
       bool is_backward)
      : steps(sequence.dim(0)),
        batch(sequence.dim(1)),
        width(weight.dim(0)),
        threads_(call.threads),
        is_real_(is_real.as<bool>()),
        is_reversed_(bool(call.options[0]) != is_backward),
        depth_(weight.dim(is_backward)),
        columns_(weight.dim(!is_backward)),
        memory_(packed_size(depth_, columns_)),
        weight_{memory_, kPanel, depth_ * kPanel} {
    const Matrix matrix{weight.floats(), weight.dim(1)};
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

}  // namespace

// projected, weight, bias, cell, hidden, is_real
//     -> sequence, cell, hidden, old_hiddens, by_gate, by_cell, by_old_cell
//
// The last four may all be empty.
void lstm_fwd(const Call& call) {
  const Loop loop(call, call.inputs[0], call.inputs[1], call.inputs[5], false);
  const Index width = loop.width;
  const auto in = floats<3>(call.inputs);
  const auto out = floats<7>(call.results);
  copy(call.inputs[3].floats(), loop.batch * width, out[1]);
  copy(call.inputs[4].floats(), loop.batch * width, out[2]);
  loop.forward(in[0], out[2], [=](Step step, const float* product) {
    const Index at = step.cell * width;
    const float *projected = in[0] + 4 * at, *bias = in[2];
    float *cell = out[1] + step.row * width, *hidden = out[2] + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      auto gate = [&](Index number) {
        const Index k = number * width + j;
        return lanes.load(projected + k) + lanes.load(bias + k) + lanes.load(product + k);
      };
      const Vec i = sigmoid(gate(0)), f = sigmoid(gate(1)), o = sigmoid(gate(2)), g = tanh(gate(3));
      const Vec old_cell = lanes.load(cell + j), new_cell = f * old_cell + i * g;
      const Vec squashed = tanh(new_cell);
      if (out[3]) {
        float* by_gate = out[4] + 4 * at + j;
        lanes.store(out[3] + at + j, lanes.load(hidden + j));
        lanes.store(by_gate, g * i * (1 - i));
        lanes.store(by_gate + width, old_cell * f * (1 - f));
        lanes.store(by_gate + 2 * width, squashed * o * (1 - o));
        lanes.store(by_gate + 3 * width, i * (1 - g * g));
        lanes.store(out[5] + at + j, o * (1 - squashed * squashed));
        lanes.store(out[6] + at + j, f);
      }
      lanes.store(out[0] + at + j, step.is_real ? o * squashed : Vec{});
      if (!step.is_real) return;
      lanes.store(cell + j, new_cell);
      lanes.store(hidden + j, o * squashed);
    });
  });
}

// weight, is_real, by_gate, by_cell, by_old_cell, dsequence, dcell, dhidden
//     -> dprojected, dcell, dhidden
//
// `dprojected` may be the memory of `by_gate`.
void lstm_bwd(const Call& call) {
  const Loop loop(call, call.inputs[5], call.inputs[0], call.inputs[1], true);
  const Index width = loop.width;
  const auto in = floats<8>(call.inputs);
  const auto out = floats<3>(call.results);
  copy(in[6], loop.batch * width, out[1]);
  copy(in[7], loop.batch * width, out[2]);
  loop.backward({in[3], in[4], in[5]}, out[0], out[2], [=](Step step) {
    if (!step.is_real) return;
    const Index at = step.cell * width;
    float *dcell = out[1] + step.row * width, *dhidden = out[2] + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      const Vec dy = lanes.load(dhidden + j) + lanes.load(in[5] + at + j);
      const Vec dnew_cell = lanes.load(dcell + j) + dy * lanes.load(in[3] + at + j);
      UNROLL for (Index gate = 0; gate < 4; ++gate) {
        const Index k = 4 * at + gate * width + j;
        lanes.store(out[0] + k, (gate == 2 ? dy : dnew_cell) * lanes.load(in[2] + k));
      }
      lanes.store(dcell + j, dnew_cell * lanes.load(in[4] + at + j));
      lanes.store(dhidden + j, Vec{});
    });
  });
}

// projected, weight, bias, hidden, is_real
//     -> sequence, hidden, old_hiddens, by_gate, by_new, by_old_hidden
//
// The last four may all be empty.
void gru_fwd(const Call& call) {
  const Loop loop(call, call.inputs[0], call.inputs[1], call.inputs[4], false);
  const Index width = loop.width;
  const auto in = floats<4>(call.inputs);
  const auto out = floats<6>(call.results);
  copy(in[3], loop.batch * width, out[1]);
  loop.forward(in[0], out[1], [=](Step step, const float* product) {
    const Index at = step.cell * width;
    float* hidden = out[1] + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      auto from_input = [&](Index gate) { return lanes.load(in[0] + 3 * at + gate * width + j); };
      auto from_hidden = [&](Index gate) {
        return lanes.load(product + gate * width + j) + lanes.load(in[2] + gate * width + j);
      };
      const Vec z = sigmoid(from_input(0) + from_hidden(0));
      const Vec r = sigmoid(from_input(1) + from_hidden(1));
      const Vec recurrent = from_hidden(2), n = tanh(from_input(2) + r * recurrent);
      const Vec old = lanes.load(hidden + j), updated = (1 - z) * n + z * old;
      if (out[2]) {
        const Vec by_new = (1 - z) * (1 - n * n);
        float* by_gate = out[3] + 3 * at + j;
        lanes.store(out[2] + at + j, old);
        lanes.store(by_gate, (old - n) * z * (1 - z));
        lanes.store(by_gate + width, by_new * recurrent * r * (1 - r));
        lanes.store(by_gate + 2 * width, by_new * r);
        lanes.store(out[4] + at + j, by_new);
        lanes.store(out[5] + at + j, z);
      }
      lanes.store(out[0] + at + j, step.is_real ? updated : Vec{});
      if (step.is_real) lanes.store(hidden + j, updated);
    });
  });
}

// weight, is_real, by_gate, by_new, by_old_hidden, dsequence, dhidden
//     -> dproducts, dprojected, dhidden
//
// `dproducts` may be the memory of `by_gate`.
void gru_bwd(const Call& call) {
  const Loop loop(call, call.inputs[5], call.inputs[0], call.inputs[1], true);
  const Index width = loop.width;
  const auto in = floats<7>(call.inputs);
  const auto out = floats<3>(call.results);
  copy(in[6], loop.batch * width, out[2]);
  loop.backward({in[3], in[4], in[5]}, out[0], out[2], [=](Step step) {
    const Index at = step.cell * width;
    if (!step.is_real) return void(std::fill_n(out[1] + 3 * at, 3 * width, 0.0f));
    float* dhidden = out[2] + step.row * width;
    for_vectors(width, [&](Index j, auto lanes) {
      const Vec dy = lanes.load(dhidden + j) + lanes.load(in[5] + at + j);
      UNROLL for (Index gate = 0; gate < 3; ++gate) {
        const Index k = 3 * at + gate * width + j;
        const Vec dproduct = dy * lanes.load(in[2] + k);
        lanes.store(out[0] + k, dproduct);
        lanes.store(out[1] + k, gate == 2 ? dy * lanes.load(in[3] + at + j) : dproduct);
      }
      lanes.store(dhidden + j, dy * lanes.load(in[4] + at + j));
    });
  });
}

}  // namespace burnjax
