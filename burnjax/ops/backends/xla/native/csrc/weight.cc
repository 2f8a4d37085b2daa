#include "weight.h"

namespace burnjax {
namespace {

constexpr Index kMinBlockBytes = 16;  // The lanes of the widest vector.

std::string_view dtype_of(Index bits) {
  require(bits == 32 || bits == 16 || bits == 8 || bits == 4, "`bits` to be 32, 16, 8 or 4");
  if (bits >= 16) return bits == 32 ? kDtype<float> : kDtype<Bfloat16>;
  return bits == 8 ? kDtype<std::int8_t> : kDtype<std::uint8_t>;
}

}  // namespace

Weight::Weight(const Call& call, Index rank)
    : bits(call.option("bits")),
      array(call.input("weight").of_rank(rank).of_dtype(dtype_of(bits))) {
  const Array<float> factors = call.input("scales", only_if(bits < 16)).of_rank(rank);
  for (Index axis = 0; axis < rank - 1; ++axis) factors.with_dim(axis, array.dim(axis));
  scales = factors, blocks = factors ? factors.dim(-1) : 0;
  height = array.dim(-2), width = array.dim(-1) * (bits == 4 ? 2 : 1);
  require(!scales || row_bytes() % (blocks * kMinBlockBytes) == 0,
          "`scales` to cut each row of `weight` into blocks of whole vectors");
}

Weight Weight::from_row(Index i) const {
  Weight rest = *this;
  rest.array.data = const_cast<char*>(row(i)), rest.scales += i * blocks;
  return rest;
}

Matrix Weight::read(Range rows, Range columns, float* copy) const {
  if (bits == 32) return {reinterpret_cast<const float*>(row(rows.begin)) + columns.begin, width};
  const Range whole{columns.begin / kLanes * kLanes, columns.end};
  const Index stride = copy_size(1, columns.size());
  with_format([&](auto format) {
    for (Index first = rows.begin; first < rows.end; first += kOutputs) {
      Outputs own;
      float* to[kOutputs];
      for (int j = 0; j < kOutputs; ++j) {
        own[j] = std::min(first + j, rows.end - 1), to[j] = copy + (own[j] - rows.begin) * stride;
      }
      format.visit(own, whole, [&](Index at, auto, auto vector_of) {
        UNROLL for (int j = 0; j < kOutputs; ++j) store(to[j] + (at - whole.begin), vector_of(j));
      });
    }
  });
  return {copy + (columns.begin - whole.begin), stride};
}

void Weight::prefetch(Range rows, Range columns) const {
  const auto* first = reinterpret_cast<const float*>(row(rows.begin) + columns.begin * bits / 8);
  prefetch_in_products(first, columns.size() * bits / 32, rows.size(), row_bytes() / 4);
}

}  // namespace burnjax
