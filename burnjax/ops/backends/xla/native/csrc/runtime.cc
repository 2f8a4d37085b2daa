#include "runtime.h"

#include <sys/mman.h>

#include <atomic>
#include <map>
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
// that are released wait here, so that no step pages them in again.
class FreeBlocks {
 public:
  std::pair<std::size_t, void*> take(std::size_t wanted) {
    std::size_t bytes = kMinBytes;
    while (bytes < wanted) bytes *= 2;  // Pages that are never touched cost nothing.
    {
      const std::lock_guard lock(mutex_);
      if (auto found = blocks_.lower_bound(bytes); found != blocks_.upper_bound(4 * bytes)) {
        const std::pair<std::size_t, void*> block = *found;
        blocks_.erase(found);
        return block;
      }
    }
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    return {bytes, data};
  }

  void give(std::size_t bytes, void* data) {
    if (bytes > kMaxKeptBytes) return void(munmap(data, bytes));
    const std::lock_guard lock(mutex_);
    blocks_.emplace(bytes, data);
  }

 private:
  static constexpr std::size_t kMinBytes = 1 << 16, kMaxKeptBytes = 1 << 27;
  std::mutex mutex_;
  std::multimap<std::size_t, void*> blocks_;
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

Scratch::~Scratch() { --scratch_stack.in_use; }

}  // namespace burnjax
