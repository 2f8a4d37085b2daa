#include "runtime.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>

#include "pool.h"
#include "stored.h"

namespace burnjax {
namespace {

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
  std::mutex mutex;
  std::condition_variable finished;
  std::exception_ptr error;

  void help() {
    FlushDenormals flush;
    for (Index item; (item = next++) < items;) {
      try {
        (*work)(item);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (!error) error = std::current_exception();
      }
      if (++done == items) {
        const std::lock_guard lock(mutex);
        finished.notify_one();
      }
    }
  }

  // Most waits are shorter than waking a thread would take, so it spins before it blocks.
  void wait() {
    using Clock = std::chrono::steady_clock;
    if (done == items) return;
    const auto deadline = Clock::now() + std::chrono::microseconds(500);
    while (Clock::now() < deadline) {
      std::this_thread::yield();
      if (done == items) return;
    }
    std::unique_lock lock(mutex);
    finished.wait(lock, [&] { return done == items; });
  }
};

}  // namespace

// The caller works too, and waits only for items that have started, so a busy pool cannot block it.
void Threads::for_each(Index items, const std::function<void(Index)>& work) const {
  auto job = std::make_shared<Job>();
  job->items = items;
  job->work = &work;
  try {
    for (Index helper = 1; helper < std::min(items, count); ++helper) {
      schedule([job] { job->help(); });
    }
  } catch (...) {
    // Some helpers may be reading `work` already, so the caller goes on with fewer of them.
  }
  job->help();
  job->wait();
  if (job->error) std::rethrow_exception(job->error);
}

void Threads::for_ranges(Index rows, Index floats, const std::function<void(Range)>& work) const {
  if (rows == 0) return;
  const Index parts = parts_for(rows * floats, std::min(rows, 8 * count));
  for_each(parts, [&](Index part) { work(part_of(rows, parts, part)); });
}

Buffer::Buffer(Index size) : data_(nullptr, {}) {
  if (size == 0) return;
  const std::size_t wanted = size * sizeof(float);
  std::size_t bytes = kReusesMemory ? 1 << 16 : wanted;
  while (bytes < wanted) bytes *= 2;  // Pages that are never touched cost nothing.
  const Block block = take_block(bytes, 4 * bytes);
  if (!block.data) throw std::bad_alloc();
  data_ = {static_cast<float*>(block.data), {block.bytes}};
}

void Buffer::Release::operator()(float* data) const { give_block({data, bytes}); }

Scratch::Scratch(Index size) {
  auto& [buffers, in_use] = scratch_stack;
  if (in_use == buffers.size()) buffers.emplace_back(Buffer(), 0);
  if (size > buffers[in_use].second || !kReusesMemory) buffers[in_use] = {Buffer(size), size};
  data_ = buffers[in_use++].first;
}

Scratch::~Scratch() {
  constexpr Index kMaxKept = 1 << 21;  // A larger one is in no cache, and goes back to the pool.
  auto& released = scratch_stack.buffers[--scratch_stack.in_use];
  if (released.second > kMaxKept) released = {Buffer(), 0};
}

void convert(FloatPointer from, Index size, FloatPointer to) {
  from.visit([&](auto* source) { to.visit([&](auto* target) { convert(source, size, target); }); });
}

}  // namespace burnjax
