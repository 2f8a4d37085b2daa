// The one entry point that XLA calls, and the checks of what it passes. Only this file includes
// XLA's headers, which compile slowly.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <new>
#include <stdexcept>
#include <string>

#include "kernel.h"

namespace burnjax {

namespace ffi = xla::ffi;

struct Frame {
  ffi::RemainingArgs inputs;
  ffi::RemainingRets results;
  ffi::Span<const Index> options;
  std::size_t inputs_taken = 0, results_taken = 0, options_taken = 0;
};

namespace {

using std::string, std::to_string;

// Kernels register while the library loads, in any order, so the map is made on first use.
auto& kernels() {
  static auto& by_name = *new std::map<std::string_view, void (*)(const Call&)>;
  return by_name;
}

[[noreturn, gnu::cold]] void refuse(const char* name, const string& given, const string& expected) {
  throw std::invalid_argument("`" + string(name) + "` " + given + ", but expected " + expected);
}

[[gnu::cold]] string text(const Index* dims, Index rank) {
  string all;
  for (Index i = 0; i < rank; ++i) {
    all += (i ? ", " : "") + (dims[i] == kAny ? "any" : to_string(dims[i]));
  }
  return "[" + all + "]";
}

[[noreturn, gnu::cold]] void refuse_shape(const Argument& array, const string& expected) {
  refuse(array.name, "has shape " + text(array.dims, array.rank), expected);
}

std::string_view name_of(ffi::DataType dtype) {
  constexpr std::pair<ffi::DataType, std::string_view> kNames[] = {
      {ffi::F32, kDtype<float>},        {ffi::BF16, kDtype<Bfloat16>},
      {ffi::PRED, kDtype<bool>},        {ffi::S8, kDtype<std::int8_t>},
      {ffi::U8, kDtype<std::uint8_t>},  {ffi::S32, kDtype<std::int32_t>},
      {ffi::U32, kDtype<std::uint32_t>}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return name;
  }
  return "of a dtype that no kernel takes";
}

std::size_t take(const char* name, const char* kind, std::size_t& taken, std::size_t passed) {
  if (taken == passed) refuse(name, "was not passed", "it as " + (kind + to_string(taken)));
  return taken++;
}

Argument declare(const char* name, Presence presence, const ffi::AnyBuffer& buffer) {
  const Index size = buffer.element_count(), rank = buffer.dimensions().size();
  void* data = size ? buffer.untyped_data() : nullptr;
  const Argument array{
      name, name_of(buffer.element_type()), data, buffer.dimensions().begin(), rank, size};
  if (presence == (size ? kAbsent : kRequired)) {
    refuse_shape(array, size ? "it to be empty in this call" : "it not to be empty");
  }
  return array;
}

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
               std::string_view kernel, ffi::Span<const Index> options) {
  auto error = [&](ffi::ErrorCode code, const char* reason) {
    return ffi::Error(code, "In the native kernel " + string(kernel) + ": " + reason + ".");
  };
  try {
    const auto found = kernels().find(kernel);
    require(found != kernels().end(), "the name of a registered kernel");
    Frame frame{inputs, results, options};
    const Threads threads{std::max<Index>(pool.num_threads(), 1),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    FlushDenormals flush;
    found->second({frame, threads});
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::invalid_argument& exception) {
    return error(ffi::ErrorCode::kInvalidArgument, exception.what());
  } catch (const std::exception& exception) {
    return error(ffi::ErrorCode::kInternal, exception.what());
  } catch (...) {
    return error(ffi::ErrorCode::kInternal, "an unknown exception");
  }
}

}  // namespace

void register_kernel(std::string_view name, void (*run)(const Call&)) { kernels()[name] = run; }

void require(bool holds, const char* expected) {
  if (!holds) throw std::invalid_argument("expected " + string(expected));
}

Argument Call::input(const char* name, Presence presence) const {
  const std::size_t at = take(name, "input ", frame.inputs_taken, frame.inputs.size());
  return declare(name, presence, *frame.inputs.get<ffi::AnyBuffer>(at));
}

Argument Call::result(const char* name, Presence presence) const {
  const std::size_t at = take(name, "result ", frame.results_taken, frame.results.size());
  return declare(name, presence, **frame.results.get<ffi::AnyBuffer>(at));
}

Index Call::option(const char* name, Index least, Index most) const {
  const Index value =
      frame.options[take(name, "option ", frame.options_taken, frame.options.size())];
  if (value < least) refuse(name, "is " + to_string(value), "at least " + to_string(least));
  if (value > most) refuse(name, "is " + to_string(value), "at most " + to_string(most));
  return value;
}

void Call::require_all_taken() const {
  auto check = [](const char* kind, std::size_t passed, std::size_t taken) {
    if (passed != taken) refuse(kind, "has length " + to_string(passed), to_string(taken));
  };
  check("inputs", frame.inputs.size(), frame.inputs_taken);
  check("results", frame.results.size(), frame.results_taken);
  check("options", frame.options.size(), frame.options_taken);
}

Index Argument::dim(Index axis) const {
  if (axis < -rank || axis >= rank) refuse_shape(*this, "it to have axis " + to_string(axis));
  return dims[axis < 0 ? axis + rank : axis];
}

const Argument& Argument::shaped(std::initializer_list<Index> shape) const {
  auto fits = [](Index dim, Index expected) { return dim == expected || expected == kAny; };
  if (!data || std::equal(dims, dims + rank, shape.begin(), shape.end(), fits)) return *this;
  refuse_shape(*this, text(shape.begin(), shape.size()));
}

const Argument& Argument::like(const Argument& other) const {
  if (!data || std::equal(dims, dims + rank, other.dims, other.dims + other.rank)) return *this;
  refuse_shape(*this, text(other.dims, other.rank) + ", as `" + other.name + "` has");
}

const Argument& Argument::sized(Index count) const {
  if (!data || size == count) return *this;
  refuse_shape(*this, to_string(count) + " elements");
}

const Argument& Argument::of_rank(Index count) const {
  if (!data || rank == count) return *this;
  refuse_shape(*this, to_string(count) + " dims");
}

const Argument& Argument::with_dim(Index axis, Index length) const {
  if (!data || dim(axis) == length) return *this;
  refuse_shape(*this, to_string(length) + " along axis " + to_string(axis));
}

const Argument& Argument::broadcasts_to(std::initializer_list<Index> shape) const {
  auto fits = [](Index dim, Index expected) { return dim == expected || dim == 1; };
  if (!data || std::equal(dims, dims + rank, shape.begin(), shape.end(), fits)) return *this;
  refuse_shape(*this, text(shape.begin(), shape.size()) + ", or 1 in any of those dims");
}

const Argument& Argument::of_dtype(std::string_view expected) const {
  if (!data || dtype == expected) return *this;
  refuse(name, "is " + string(dtype), string(expected));
}

}  // namespace burnjax

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(burnjax_run, burnjax::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<xla::ffi::Span<const std::int64_t>>("options"));
#pragma GCC visibility pop
