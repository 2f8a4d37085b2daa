// The products of each format of weight, against sums in double. It needs no XLA, so it also runs
// under an emulator. It prints the largest relative error.
#include <cmath>
#include <cstdio>
#include <random>

#include "few_rows.h"

using namespace burnjax;

// ffi.cc has these, beside XLA's headers.
namespace burnjax {
void require(bool, const char*) {}
Index Argument::dim(Index) const { return 0; }
const Argument& Argument::of_dtype(std::string_view) const { return *this; }
const Argument& Argument::of_rank(Index) const { return *this; }
const Argument& Argument::with_dim(Index, Index) const { return *this; }
Argument Call::input(const char*, Presence) const { return {}; }
Index Call::option(const char*, Index, Index) const { return 0; }
}  // namespace burnjax

std::mt19937 engine;

Index drawn(Index most) { return 1 + engine() % most; }

// With few enough bits for bfloat16.
float drawn_value() { return (drawn(255) - 128) / 64.0f; }

// A weight in some format, and its values.
struct Drawn {
  std::vector<float> values, scales;
  std::vector<std::uint8_t> bytes;
  Weight weight{Argument{}, 1};

  explicit Drawn(Index bits) {
    const Index block = bits < 16 ? 32 * drawn(3) : 1, blocks = drawn(bits < 16 ? 7 : 330);
    const Index height = drawn(120), size = height * blocks * block;
    values.resize(size), bytes.resize(size * bits / 8);
    for (Index at = 0; at < size; ++at) {
      const Index level = drawn(bits == 4 ? 16 : 256) - (bits == 4 ? 9 : 129), place = at % block;
      if (place == 0) scales.push_back(drawn_value());
      values[at] = bits < 16 ? level * scales.back() : scales.back();
      const auto* floats = reinterpret_cast<const char*>(&values[at]);
      if (bits >= 16) std::memcpy(&bytes[at * bits / 8], floats + (32 - bits) / 8, bits / 8);
      if (bits == 8) bytes[at] = level;
      if (bits == 4) {
        bytes[(at - place) / 2 + place % (block / 2)] |= (level & 15) << 4 * (2 * place / block);
      }
    }
    weight.bits = bits, weight.array.data = bytes.data(), weight.scales = scales.data();
    weight.blocks = blocks, weight.height = height, weight.width = blocks * block;
  }
};

double error_of(Index bits, int kind) {
  const Drawn all(bits);
  const Weight& weight = all.weight;
  const bool is_transposed = kind > 0, has_few_rows = kind == 2, transposes_left = kind == 0;
  const Index rows = has_few_rows ? drawn(drawn(30)) : drawn(100);
  const Index depth = is_transposed ? weight.width : weight.height;
  const Index columns = is_transposed ? weight.height : std::min(weight.width, kOwnColumns);
  std::vector<float> x(rows * depth), y(rows * columns);
  std::generate(x.begin(), x.end(), drawn_value);
  const Matrix left = transposes_left ? Matrix{x.data(), 1, rows} : Matrix{x.data(), depth};
  std::vector<Bfloat16> halves(x.size());
  convert(x.data(), x.size(), halves.data());
  const FloatPointer inputs = bits == 16 ? FloatPointer{halves.data(), true} : x.data();
  if (has_few_rows) {
    FewRows(inputs, rows, weight).multiply({0, columns}, y.data(), columns);
  } else {
    const auto dtype = inputs.is_bfloat16 ? kDtype<Bfloat16> : kDtype<float>;
    const Argument array{"x", dtype, inputs.data, nullptr, 2, rows * depth};
    Operand a({array, transposes_left ? depth : rows}, !transposes_left), b(weight, is_transposed);
    Operand::pair_if_possible(a, b);
    multiply_block(rows, columns, a, b, {y.data(), columns});
  }
  double errors = 0, sizes = 0;
  for (Index at = 0; at < rows * columns; ++at) {
    double sum = 0;
    for (Index k = 0, j = at % columns; k < depth; ++k) {
      sum += left.row(at / columns)[left.offset(k)] *
             all.values[is_transposed ? j * weight.width + k : k * weight.width + j];
    }
    errors += std::pow(y[at] - sum, 2), sizes += sum * sum;
  }
  return std::sqrt(errors / sizes);
}

int main() {
  double worst = 0;
  for (int trial = 0; trial < 120; ++trial) {
    const double error = error_of(4 << trial % 4, trial % 3);
    if (!(error <= worst) && !std::isnan(worst)) worst = error;
  }
  std::printf("dot_products %d\nerror %g\n", kHasDotProducts, worst);
}
