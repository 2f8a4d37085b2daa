// The gated delta rule, in chunks. base/kernels/delta_rule.py has the formulas and their letters.
//
// A task is one row's key head, with the value heads that it serves. Their states stay in the
// cache.
#include <cmath>

#include "kernel.h"
#include "product.h"

namespace burnjax {
namespace {

constexpr Index kChunk = 32;  // The work within a chunk grows with its square.
constexpr float kEpsilon = 1e-6f;

// A row-major matrix, whose rows can be read in whole vectors.
struct Rows {
  float* data;
  Index stride;

  float* operator[](Index i) const { return data + i * stride; }
  Rows from(Index i) const { return {(*this)[i], stride}; }
  Matrix transposed() const { return {data, 1, stride}; }
  operator Matrix() const { return {data, stride}; }
  operator Panels() const { return {data, stride}; }
  operator Product() const { return {data, stride}; }
};

template <class Memory = Scratch>
struct OwnRows : private Memory, Rows {
  OwnRows(Index rows, Index columns)
      : Memory(rows * padded_stride(columns)),
        Rows{Memory::operator float*(), padded_stride(columns)} {}
  using Rows::operator[];
};

void times(ProductSize size, Matrix left, Rows right, Rows result, bool adds = false) {
  multiply(size, left, right, result, adds);
}

INLINE float dot(const float* x, const float* y, Index size) {
  Vec sum{};
  for_vectors(size, [&](Index at, auto lanes) { sum += lanes.load(x + at) * lanes.load(y + at); });
  return sum_lanes(sum);
}

INLINE void scaled(float factor, const float* x, Index size, float* to) {
  for_vectors(size,
              [&](Index at, auto lanes) { lanes.store(to + at, factor * lanes.load(x + at)); });
}

INLINE void add_scaled(float factor, const float* x, Index size, float* to) {
  for_vectors(size, [&](Index at, auto lanes) {
    lanes.store(to + at, lanes.load(to + at) + factor * lanes.load(x + at));
  });
}

// A step of substitution: subtracts `factors[j * stride] * x[j]` from `x[i]`, for j in `others`.
INLINE void eliminate(Rows x, Index i, Range others, const float* factors, Index stride,
                      Index size) {
  for_vector_runs(size, [&](Index at, auto lanes, auto count) {
    Vec sums[count];
    for (Index v = 0; v < count; ++v) sums[v] = lanes.load(x[i] + at + v * kLanes);
    for (Index j = others.begin; j < others.end; ++j) {
      for (Index v = 0; v < count; ++v) {
        sums[v] -= factors[j * stride] * lanes.load(x[j] + at + v * kLanes);
      }
    }
    for (Index v = 0; v < count; ++v) lanes.store(x[i] + at + v * kLanes, sums[v]);
  });
}

struct DeltaRule : Call {
  Array<float> queries = input("query").of_rank(4), keys = input("key").like(queries);
  Index batch = keys.dim(0), steps = keys.dim(1), key_heads = keys.dim(2), d_key = keys.dim(3);
  Array<float> values = input("value").shaped({batch, steps, kAny, kAny});
  Index heads = values.dim(2), d_value = values.dim(3), group = heads / key_heads;
  Array<float> log_decays = input("log_decay").shaped({batch, steps, heads});
  Array<float> betas = input("beta").like(log_decays);
  Array<float> first_states = input("state", kOptional).shaped({batch, heads, d_key, d_value});
  Array<float> scale = input("scale").sized(1);
  bool normalizes = option("normalizes", 0, 1);

  template <class Work>
  void for_tasks(Work work) const {
    require(heads % key_heads == 0, "key heads that divide the value heads");
    threads.for_each(batch * key_heads, work);
  }
};

// One task's current chunk, and what both passes compute of it.
struct Chunk {
  const DeltaRule& call;
  const Index task;
  const Index d_key = call.d_key, d_value = call.d_value, group = call.group;
  const Index count = ceil_div(call.steps, kChunk);

  // Set by `read`.
  Index n = 0, first_step = 0;
  OwnRows<> qk{2 * kChunk, d_key}, k_transposed{d_key, kChunk};  // Q, with K below it.
  OwnRows<> gram{2 * kChunk, kChunk};                            // qk @ K.T
  float inverse_norms[2 * kChunk] = {};
  // Set by `read_gates`.
  OwnRows<> decay{kChunk, kChunk}, lower{kChunk, kChunk}, scores{kChunk, kChunk};
  float a[kChunk] = {}, beta[kChunk] = {};
  OwnRows<> decayed_u{kChunk, d_value};

  Rows k() const { return qk.from(n); }
  float e(Index i) const { return decay[n - 1][i]; }
  Index key_at(Index i) const { return (first_step + i) * call.key_heads + task % call.key_heads; }
  Index head_at(Index i, Index member) const { return key_at(i) * group + member; }

  // The states of the task's heads, one below the other. Null stands for zeros.
  void read_states(const float* from, Rows to) const {
    for (Index i = 0, rows = group * d_key; i < rows; ++i) {
      from ? copy(from + (task * rows + i) * d_value, d_value, to[i])
           : void(std::fill_n(to[i], d_value, 0.0f));
    }
  }

  void write_states(Rows from, float* to) const {
    for (Index i = 0, rows = group * d_key; to && i < rows; ++i) {
      copy(from[i], d_value, to + (task * rows + i) * d_value);
    }
  }

  void read(Index chunk) {
    n = block_of(call.steps, kChunk, chunk).size();
    first_step = task / call.key_heads * call.steps + chunk * kChunk;
    for (Index i = 0; i < 2 * n; ++i) {
      const float* x = (i < n ? call.queries : call.keys) + key_at(i % n) * d_key;
      inverse_norms[i] = call.normalizes ? 1 / std::sqrt(dot(x, x, d_key) + kEpsilon) : 1;
      scaled(inverse_norms[i] * (i < n ? *call.scale : 1), x, d_key, qk[i]);
    }
    transpose(k().data, qk.stride, n, d_key, k_transposed.data, k_transposed.stride);
    times({2 * n, n, d_key}, qk, k_transposed, gram);
  }

  void read_gates(Index member) {
    for (Index i = 0; i < n; ++i) {
      const float kept = std::exp(call.log_decays[head_at(i, member)]);
      a[i] = i ? a[i - 1] * kept : kept, beta[i] = call.betas[head_at(i, member)];
      if (i) scaled(kept, decay[i - 1], i, decay[i]);
      decay[i][i] = 1;
      std::fill_n(scores[i], kChunk, 0.0f);
      for_vectors(i + 1, [&](Index j, auto lanes) {
        const Vec d = lanes.load(decay[i] + j);
        lanes.store(scores[i] + j, d * lanes.load(gram[i] + j));
        lanes.store(lower[i] + j, beta[i] * d * lanes.load(gram[n + i] + j));
      });
    }
  }

  // Turns `error` from K @ S into V - a * K @ S, solves for U, and updates the state.
  void advance(Index member, Rows error, Rows u, Rows state) const {
    for (Index i = 0; i < n; ++i) {
      const float* v = call.values + head_at(i, member) * d_value;
      for_vectors(d_value, [&](Index at, auto lanes) {
        const Vec difference = lanes.load(v + at) - a[i] * lanes.load(error[i] + at);
        lanes.store(error[i] + at, difference);
        lanes.store(u[i] + at, beta[i] * difference);
      });
      eliminate(u, i, {0, i}, lower[i], 1, d_value);
      scaled(e(i), u[i], d_value, decayed_u[i]);
    }
    decay_state(state);
    times({d_key, d_value, n}, k_transposed, decayed_u, state, true);
  }

  void decay_state(Rows state) const {
    for (Index i = 0; i < d_key; ++i) scaled(a[n - 1], state[i], d_value, state[i]);
  }
};

struct Forward : DeltaRule {
  Array<float> ys = result("y").like(values);
  Array<float> last_states = result("last", kOptional).shaped({batch, heads, d_key, d_value});
  void run() const;
};

void Forward::run() const {
  for_tasks([&](Index task) {
    Chunk c{*this, task};
    const OwnRows<> states(group * d_key, d_value), read(2 * kChunk, d_value), u(kChunk, d_value);
    c.read_states(first_states, states);
    for (Index chunk = 0; chunk < c.count; ++chunk) {
      c.read(chunk);
      for (Index member = 0, n = c.n; member < group; ++member) {
        const Rows state = states.from(member * d_key);
        const Rows y{ys + c.head_at(0, member) * d_value, heads * d_value};
        c.read_gates(member);
        times({2 * n, d_value, d_key}, c.qk, state, read);
        c.advance(member, read.from(n), u, state);
        for (Index i = 0; i < n; ++i) scaled(c.a[i], read[i], d_value, y[i]);
        times({n, d_value, n}, c.scores, u, y, true);
      }
    }
    c.write_states(states, last_states);
  });
}

struct Backward : DeltaRule {
  Array<float> dys = input("dy").like(values);
  Array<float> dlast = input("dlast").shaped({batch, heads, d_key, d_value});
  Array<float> dqueries = result("dquery").like(queries), dkeys = result("dkey").like(keys);
  Array<float> dvalues = result("dvalue").like(values);
  Array<float> dlog_decays = result("dlog_decay").like(betas), dbetas = result("dbeta").like(betas);
  Array<float> dfirst = result("dstate", only_if(first_states)).like(dlast);
  void run() const;
};

// One task's backward pass. It first runs forward again, and keeps each chunk's S.T, error and U.
struct BackwardTask {
  const Backward& call;
  Chunk& c;
  const Index d_key = call.d_key, d_value = call.d_value, group = call.group;

  const OwnRows<Buffer> old_states{c.count * group * d_value, d_key};
  const OwnRows<Buffer> written{c.count * group * 2 * kChunk, d_value};
  const OwnRows<> states{group * d_key, d_value};  // On the way back, their cotangents.
  const OwnRows<> dqk{2 * kChunk, d_key}, dgram{2 * kChunk, kChunk};
  const OwnRows<> dread{2 * kChunk, d_value}, by_state{2 * kChunk, d_key};
  const OwnRows<> u_transposed{d_value, kChunk}, by_u{2 * kChunk, kChunk};
  const OwnRows<> dnew_transposed{d_value, d_key};

  Rows old_state(Index at) const { return old_states.from(at * d_value); }
  Rows error(Index at) const { return written.from(at * 2 * kChunk); }
  Rows u(Index at) const { return error(at).from(kChunk); }

  void run() {
    c.read_states(call.first_states, states);
    for (Index chunk = 0; chunk < c.count; ++chunk) {
      c.read(chunk);
      for (Index member = 0; member < group; ++member) replay(member, chunk * group + member);
    }
    c.read_states(call.dlast, states);
    for (Index chunk = c.count; chunk--;) {
      c.read(chunk);
      std::fill_n(dqk.data, 2 * c.n * dqk.stride, 0.0f);
      std::fill_n(dgram.data, 2 * c.n * dgram.stride, 0.0f);
      for (Index member = 0; member < group; ++member) step_back(member, chunk * group + member);
      write_queries_and_keys();
    }
    c.write_states(states, call.dfirst);
  }

  void replay(Index member, Index at) {
    const Rows state = states.from(member * d_key);
    c.read_gates(member);
    transpose(state.data, state.stride, d_key, d_value, old_state(at).data, old_states.stride);
    times({c.n, d_value, d_key}, c.k(), state, error(at));
    c.advance(member, error(at), u(at), state);
  }

  void step_back(Index member, Index at) {
    const Index n = c.n;
    const Rows dstate = states.from(member * d_key), z = dread.from(n);
    float dbeta[kChunk], dlog_a[kChunk], dlog_e[kChunk];
    c.read_gates(member);

    // `dread` gets dY, and below it the cotangent of `beta * error`.
    times({n, d_value, d_key}, c.k(), dstate, z);
    for (Index i = 0; i < n; ++i) {
      copy(call.dys + c.head_at(i, member) * d_value, d_value, dread[i]);
      scaled(c.e(i), z[i], d_value, z[i]);
    }
    times({n, d_value, n}, c.scores.transposed(), dread, z, true);
    for (Index i = n; i--;) eliminate(z, i, {i + 1, n}, c.lower.data + i, c.lower.stride, d_value);
    transpose(u(at).data, written.stride, n, d_value, u_transposed.data, u_transposed.stride);
    times({2 * n, n, d_value}, dread, u_transposed, by_u);

    // Then it becomes the cotangent of `qk @ S`.
    for (Index i = 0; i < n; ++i) {
      dbeta[i] = dot(z[i], error(at)[i], d_value);
      scaled(c.beta[i], z[i], d_value, call.dvalues + c.head_at(i, member) * d_value);
      scaled(-c.a[i] * c.beta[i], z[i], d_value, z[i]);
      scaled(c.a[i], dread[i], d_value, dread[i]);
    }
    times({2 * n, d_key, d_value}, dread, old_state(at), by_state);
    for (Index i = 0; i < n; ++i) {
      dlog_a[i] = dot(by_state[i], c.qk[i], d_key) + dot(by_state[n + i], c.k()[i], d_key);
    }
    for (Index i = 0; i < 2 * n; ++i) add_to(dqk[i], by_state[i], d_key);

    // Through the new state.
    transpose(dstate.data, dstate.stride, d_key, d_value, dnew_transposed.data,
              dnew_transposed.stride);
    times({n, d_key, d_value}, u(at), dnew_transposed, by_state);
    for (Index i = 0; i < n; ++i) {
      dlog_e[i] = c.e(i) * dot(by_state[i], c.k()[i], d_key);
      add_scaled(c.e(i), by_state[i], d_key, dqk[n + i]);
    }
    float kept = 0;
    for (Index i = 0; i < d_value; ++i) kept += dot(dnew_transposed[i], old_state(at)[i], d_key);
    dlog_a[n - 1] += c.a[n - 1] * kept;
    c.decay_state(dstate);
    times({d_key, d_value, 2 * n}, c.qk.transposed(), dread, dstate, true);

    write_gates(member, dbeta, dlog_a, dlog_e);
  }

  // The decay of step m is in D[i, j] for i >= m > j. `columns` sums those over i, from e's on.
  void write_gates(Index member, const float* dbeta, const float* dlog_a, float* columns) const {
    const Index n = c.n;
    float dlog_a_below = 0;
    for (Index i = n; i--;) {
      Vec by_beta{}, by_decay{};
      for_vectors(i, [&](Index j, auto lanes) {
        const Vec d = lanes.load(c.decay[i] + j);
        const Vec dscore = d * lanes.load(by_u[i] + j), dlower = -d * lanes.load(by_u[n + i] + j);
        const Vec term = dlower * lanes.load(c.gram[n + i] + j);
        const Vec sum =
            lanes.load(columns + j) + dscore * lanes.load(c.gram[i] + j) + c.beta[i] * term;
        lanes.store(columns + j, sum);
        lanes.store(dgram[i] + j, lanes.load(dgram[i] + j) + dscore);
        lanes.store(dgram[n + i] + j, lanes.load(dgram[n + i] + j) + c.beta[i] * dlower);
        by_beta += lanes.keep(term), by_decay += lanes.keep(sum);
      });
      dgram[i][i] += by_u[i][i];
      dlog_a_below += dlog_a[i];
      call.dbetas[c.head_at(i, member)] = dbeta[i] + sum_lanes(by_beta);
      call.dlog_decays[c.head_at(i, member)] = dlog_a_below + sum_lanes(by_decay);
    }
  }

  void write_queries_and_keys() const {
    const Index n = c.n;
    times({2 * n, d_key, n}, dgram, c.k(), dqk, true);
    times({n, d_key, 2 * n}, dgram.transposed(), c.qk, dqk.from(n), true);
    for (Index i = 0; i < 2 * n; ++i) {
      const Index at = c.key_at(i % n) * d_key;
      const float* x = (i < n ? call.queries : call.keys) + at;
      const float norm = c.inverse_norms[i];
      if (call.normalizes) add_scaled(-norm * norm * dot(dqk[i], x, d_key), x, d_key, dqk[i]);
      scaled(norm * (i < n ? *call.scale : 1), dqk[i], d_key,
             (i < n ? call.dqueries : call.dkeys) + at);
    }
  }
};

void Backward::run() const {
  for_tasks([&](Index task) {
    Chunk chunk{*this, task};
    BackwardTask{*this, chunk}.run();
  });
}

const Register<Forward> kForward("delta_rule_fwd");
const Register<Backward> kBackward("delta_rule_bwd");

}  // namespace
}  // namespace burnjax
