#include "runtime.h"

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>

namespace burnjax {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kReusesMemory = false;  // A larger buffer would hide an overflow.
#else
constexpr bool kReusesMemory = true;
#endif

constexpr std::align_val_t kAlignment{kCacheLine * sizeof(float)};

// Buffers are mapped apart from malloc's heap, where they would fence in XLA's large one. Those
// that are released wait here, so that no step pages them in again. When the pool is full, the
// blocks that have waited longest go back to the system.
class FreeBlocks {
 public:
  using Block = std::pair<std::size_t, void*>;

  FreeBlocks() { blocks_.reserve(kMaxPoolBytes / kMinBytes); }  // So that `give` cannot throw.

  Block take(std::size_t wanted) {
    std::size_t bytes = kMinBytes;
    while (bytes < wanted) bytes *= 2;  // Pages that are never touched cost nothing.
    for (const std::size_t size : {bytes, 2 * bytes, 4 * bytes}) {
      const std::lock_guard lock(mutex_);
      for (auto at = blocks_.end(); at != blocks_.begin();) {
        if ((--at)->first == size) return remove(at);
      }
    }
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    return {bytes, data};
  }

  void give(std::size_t bytes, void* data) {
    if (bytes > kMaxBlockBytes) return void(munmap(data, bytes));
    const std::lock_guard lock(mutex_);
    while (total_bytes_ + bytes > kMaxPoolBytes) {
      const Block oldest = remove(blocks_.begin());
      munmap(oldest.second, oldest.first);
    }
    blocks_.emplace_back(bytes, data);
    total_bytes_ += bytes;
  }

 private:
  Block remove(std::vector<Block>::iterator at) {
    const Block block = *at;
    blocks_.erase(at);
    total_bytes_ -= block.first;
    return block;
  }

  // Sizes are powers of two, so the pool has room for two blocks of every size at once.
  static constexpr std::size_t kMinBytes = 1 << 16, kMaxBlockBytes = 1 << 27;
  static constexpr std::size_t kMaxPoolBytes = 4 * kMaxBlockBytes;
  std::mutex mutex_;
  std::vector<Block> blocks_;  // Oldest first.
  std::size_t total_bytes_ = 0;
};
FreeBlocks& free_blocks = *new FreeBlocks;  // Never destroyed, since threads may outlive `main`.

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
  const auto [bytes, data] = kReusesMemory ? free_blocks.take(wanted)
                                           : std::pair{wanted, operator new(wanted, kAlignment)};
  data_ = {static_cast<float*>(data), {bytes}};
}

void Buffer::Release::operator()(float* data) const {
  kReusesMemory ? free_blocks.give(bytes, data) : operator delete(data, kAlignment);
}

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

}  // namespace burnjax
