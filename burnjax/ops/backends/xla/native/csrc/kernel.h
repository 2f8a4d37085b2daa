// How a kernel declares what it takes. It is a struct whose members name its inputs, results and
// options, each kind in the order in which Python passes them:
//
//     struct Scale : Call {
//       Array<float> x = input("x"), factors = input("factors", kOptional).shaped({x.dim(-1)});
//       Array<float> y = result("y").like(x);
//       bool negates = option("negates", 0, 1);
//       void run() const;
//     };
//     const Register<Scale> kScale("scale");
//
// `run` is called only if every dtype, shape and count is as declared. Otherwise Python gets an
// error that names the kernel and the array.
#pragma once

#include <initializer_list>
#include <string_view>

#include "stored.h"

namespace burnjax {

// An absent input, or a result that nothing reads, is passed as an empty array of any dtype.
enum Presence { kRequired, kOptional, kAbsent };
inline Presence only_if(bool is_needed) { return is_needed ? kRequired : kAbsent; }

constexpr Index kAny = std::numeric_limits<Index>::max();

// A row-major array of any dtype. Its checks return it, and let an absent one pass.
struct Argument {
  const char* name;
  std::string_view dtype;
  void* data;  // Null if it is absent.
  const Index* dims;
  Index rank, size;

  Index dim(Index axis) const;

  const Argument& shaped(std::initializer_list<Index> shape) const;  // A dim may be `kAny`.
  const Argument& like(const Argument& other) const;
  const Argument& sized(Index count) const;
  const Argument& of_rank(Index count) const;
  const Argument& with_dim(Index axis, Index length) const;
  const Argument& broadcasts_to(std::initializer_list<Index> shape) const;
  const Argument& of_dtype(std::string_view expected) const;
};

template <class T>
constexpr std::string_view kDtype = std::is_same_v<T, float>           ? "float32"
                                    : std::is_same_v<T, Bfloat16>      ? "bfloat16"
                                    : std::is_same_v<T, bool>          ? "bool"
                                    : std::is_same_v<T, std::int8_t>   ? "int8"
                                    : std::is_same_v<T, std::uint8_t>  ? "uint8"
                                    : std::is_same_v<T, std::int32_t>  ? "int32"
                                    : std::is_same_v<T, std::uint32_t> ? "uint32"
                                                                       : "a dtype in kDtype";

// It serves as a pointer to its elements.
template <class T>
struct Array : Argument {
  Array(const Argument& argument) : Argument(argument.of_dtype(kDtype<T>)) {}
  operator T*() const { return static_cast<T*>(data); }
};

// An array in float32 or in bfloat16.
struct FloatArray : Argument {
  FloatArray(const Argument& argument)
      : Argument(argument.dtype == kDtype<Bfloat16> ? argument : argument.of_dtype(kDtype<float>)) {
  }

  explicit operator bool() const { return data; }
  bool is_bfloat16() const { return dtype == kDtype<Bfloat16>; }
  FloatPointer at(Index offset = 0) const { return FloatPointer{data, is_bfloat16()} + offset; }
};

// For what the other checks cannot say. `expected` completes "expected ...".
void require(bool holds, const char* expected);

struct Frame;  // What XLA passed, and how much of it has been declared.

struct Call {
  Frame& frame;
  const Threads& threads;

  // Each takes the next of its kind.
  Argument input(const char* name, Presence presence = kRequired) const;
  Argument result(const char* name, Presence presence = kRequired) const;
  Index option(const char* name, Index least = -kAny, Index most = kAny) const;

  void require_all_taken() const;
};

void register_kernel(std::string_view name, void (*run)(const Call&));

#pragma GCC diagnostic ignored "-Wmissing-braces"  // `Call` may be the base of a kernel's base.
template <class Kernel>
struct Register {
  explicit Register(std::string_view name) {
    register_kernel(name, [](const Call& call) {
      const Kernel kernel{call};
      call.require_all_taken();
      kernel.run();
    });
  }
};

}  // namespace burnjax
