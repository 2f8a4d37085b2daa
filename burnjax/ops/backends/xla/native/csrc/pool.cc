#include "pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace burnjax {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kMaxWait = std::chrono::seconds(10);
// Before the pool takes new memory, it frees all but so much. That bounds what it adds to a peak.
constexpr std::size_t kMaxSpareBytes = 1 << 28;
constexpr std::size_t kMaxBlocks = 1024;
[[maybe_unused]] constexpr std::size_t kHugeBlock = 1 << 25;

class Pool {
 public:
  Pool() {
    waiting_.reserve(kMaxBlocks);  // So that `give` cannot throw.
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] { get().has_timer_ = false, get().mutex_.unlock(); });
  }

  static Pool& get() {
    static Pool& pool = *new Pool;  // Never destroyed, since threads may outlive `main`.
    return pool;
  }

  // The smallest that fits, and of those the latest, which may still be in a cache.
  Block take(std::size_t least, std::size_t most) {
    const std::lock_guard lock(mutex_);
    auto best = waiting_.end();
    for (auto at = waiting_.begin(); at != waiting_.end(); ++at) {
      if (least <= at->block.bytes && at->block.bytes <= most) best = at, most = at->block.bytes;
    }
    if (best != waiting_.end()) return remove(best);
    while (bytes_ > kMaxSpareBytes) free_oldest();
    return {};
  }

  void give(Block block) {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() == kMaxBlocks) free_oldest();
    waiting_.push_back({block, Clock::now() + kMaxWait});
    bytes_ += block.bytes;
    if (has_timer_) return;
    try {
      std::thread([this] { free_when_due(); }).detach();
      has_timer_ = true;
    } catch (...) {
      while (!waiting_.empty()) free_oldest();
    }
  }

 private:
  struct Waiting {
    Block block;
    Clock::time_point due;
  };

  Block remove(std::vector<Waiting>::iterator at) {
    const Block block = at->block;
    waiting_.erase(at);
    bytes_ -= block.bytes;
    return block;
  }

  void free_oldest() { std::free(remove(waiting_.begin()).data); }

  void free_when_due() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty()) {
      if (const auto due = waiting_.front().due; due > Clock::now()) {
        lock.unlock();
        std::this_thread::sleep_until(due);
        lock.lock();
      } else {
        free_oldest();
      }
    }
    has_timer_ = false;
  }

  std::mutex mutex_;
  std::vector<Waiting> waiting_;  // Oldest first.
  std::size_t bytes_ = 0;
  bool has_timer_ = false;
};

}  // namespace

Block take_block(std::size_t least, std::size_t most) noexcept {
  if (const Block block = Pool::get().take(least, most); block.data) return block;
  const bool is_large = least >= kLargeBlock;
#if defined(__GLIBC__)
  // A step's buffer comes after its compilation, whose freed memory glibc would hold beside it.
  if (least >= kHugeBlock) malloc_trim(0);
#endif
  void* data;
  if (posix_memalign(&data, is_large ? kHugePage : 64, least)) return {};
#if defined(MADV_HUGEPAGE)
  if (is_large) madvise(data, least, MADV_HUGEPAGE);
#endif
  return {data, least};
}

void give_block(Block block) noexcept {
  kReusesMemory ? Pool::get().give(block) : std::free(block.data);
}

}  // namespace burnjax
