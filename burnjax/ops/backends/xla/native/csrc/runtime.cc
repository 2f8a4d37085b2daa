#include "runtime.h"

#include <atomic>
#include <new>
#include <thread>

namespace burnjax {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine * sizeof(float)};

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kReusesScratch = false;  // A larger buffer would hide an overflow.
#else
constexpr bool kReusesScratch = true;
#endif

struct ScratchStack {
  std::vector<std::pair<Buffer, Index>> buffers;
  std::size_t in_use = 0;
};
thread_local ScratchStack scratch_stack;

// A helper may start after `for_each` has returned. It then finds no item, and never reads `work`.
struct Job {
  Index items;
  const std::function<void(Index)>* work;
  std::atomic<Index> next{0}, done{0};
  std::atomic<bool> lacks_memory{false};

  void help() {
    FlushDenormals flush;
    for (Index item; (item = next++) < items; ++done) {
      try {
        (*work)(item);
      } catch (const std::bad_alloc&) {
        lacks_memory = true;
      }
    }
  }
};

}  // namespace

Index Array::size() const {
  Index size = 1;
  for (Index length : shape) size *= length;
  return size;
}

// The caller works too, and waits only for items that have started, so a busy pool cannot block it.
void Threads::for_each(Index items, const std::function<void(Index)>& work) const {
  auto job = std::make_shared<Job>();
  job->items = items;
  job->work = &work;
  for (Index helper = 1; helper < std::min(items, count); ++helper) {
    schedule([job] { job->help(); });
  }
  job->help();
  while (job->done < items) std::this_thread::yield();
  if (job->lacks_memory) throw std::bad_alloc();
}

void Threads::for_ranges(Index rows, Index floats, const std::function<void(Range)>& work) const {
  if (rows == 0) return;
  const Index parts = parts_for(rows * floats, std::min(rows, 8 * count));
  for_each(parts, [&](Index part) { work(part_of(rows, parts, part)); });
}

Buffer::Buffer(Index size)
    : data_(size ? static_cast<float*>(operator new(size * sizeof(float), kAlignment)) : nullptr) {}

void Buffer::Free::operator()(float* data) const { operator delete(data, kAlignment); }

Scratch::Scratch(Index size) {
  auto& [buffers, in_use] = scratch_stack;
  if (in_use == buffers.size()) buffers.emplace_back(Buffer(), 0);
  if (size > buffers[in_use].second || !kReusesScratch) buffers[in_use] = {Buffer(size), size};
  data_ = buffers[in_use++].first;
}

Scratch::~Scratch() { --scratch_stack.in_use; }

}  // namespace burnjax
