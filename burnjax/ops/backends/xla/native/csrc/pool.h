// Memory that is released waits in a pool, so that the next step does not page it in again.
#pragma once

#include <cstddef>

namespace burnjax {

// Blocks of at least `kLargeBlock` bytes start at a huge page, and ask for such pages.
constexpr std::size_t kHugePage = 1 << 21, kLargeBlock = 2 * kHugePage;

// It comes from the C library's allocator, so `free` may release it too.
struct Block {
  void* data;
  std::size_t bytes;
};

// A block of `least` to `most` bytes, aligned to a cache line. Without memory, `data` is null.
Block take_block(std::size_t least, std::size_t most) noexcept;
void give_block(Block block) noexcept;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kReusesMemory = false;  // A larger or a used block would hide an error.
#else
constexpr bool kReusesMemory = true;
#endif

}  // namespace burnjax
