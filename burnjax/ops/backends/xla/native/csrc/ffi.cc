// The one entry point that XLA calls. Only this file includes XLA's headers, which compile slowly.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <new>
#include <string>
#include <string_view>

#include "runtime.h"

namespace burnjax {
namespace {

namespace ffi = xla::ffi;

#define NAMED(kernel) {#kernel, kernel}
const std::map<std::string_view, Kernel*> kKernels = {
    NAMED(matmul),           NAMED(conv),           NAMED(conv_grads),       NAMED(winograd),
    NAMED(winograd_grads),   NAMED(depthwise),      NAMED(depthwise_grads),  NAMED(channel_sum),
    NAMED(batch_norm_stats), NAMED(batch_norm_bwd), NAMED(layer_norm_fwd),   NAMED(layer_norm_bwd),
    NAMED(window_max_fwd),   NAMED(window_max_bwd), NAMED(attention_fwd),    NAMED(attention_bwd),
    NAMED(linear_logsumexp), NAMED(lstm_fwd),       NAMED(lstm_bwd),         NAMED(gru_fwd),
    NAMED(gru_bwd),          NAMED(gemv),           NAMED(attention_decode),
};

Array as_array(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), {buffer.dimensions().begin(), buffer.dimensions().end()}};
}

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
               std::string_view kernel, ffi::Span<const Index> options) try {
  Call call;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    call.inputs.push_back(as_array(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    call.results.push_back(as_array(**results.get<ffi::AnyBuffer>(i)));
  }
  call.options.assign(options.begin(), options.end());
  call.threads = {std::max<Index>(pool.num_threads(), 1),
                  [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  FlushDenormals flush;
  kKernels.at(kernel)(call);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "No memory for the kernel " + std::string(kernel)};
}

}  // namespace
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
