// Puts XLA's large buffers into the pool.
//
// XLA allocates a temporary buffer for each call, and glibc unmaps any block of over 32 MiB as soon
// as it is freed. The page faults can be half of a step. jaxlib has no setting for its CPU client's
// allocator, so this redirects two of its imports. No other library is affected, and every block is
// still one of the C library's, so it does not matter who frees it.
#include "pool.h"

#if defined(__linux__)
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace burnjax {
namespace {

int pooled_posix_memalign(void** result, std::size_t alignment, std::size_t bytes) {
  if (bytes < kLargeBlock || alignment > kHugePage) return posix_memalign(result, alignment, bytes);
  // An array may live long, so it gets no block that is much too large.
  *result = take_block(bytes, bytes + bytes / 8).data;
  return *result ? 0 : ENOMEM;
}

void pooled_free(void* data) {
  const bool may_be_large = data && reinterpret_cast<std::uintptr_t>(data) % kHugePage == 0;
  const std::size_t bytes = may_be_large ? malloc_usable_size(data) : 0;
  bytes >= kLargeBlock ? give_block({data, bytes}) : std::free(data);
}

// Overwrites the library's entry for a function in its global offset table.
void redirect(const dl_phdr_info& library, const ElfW(Dyn) * dynamic, const char* name, void* to) {
  auto entry = [&](ElfW(Sxword) tag) -> ElfW(Addr) {
    for (const ElfW(Dyn)* at = dynamic; at->d_tag != DT_NULL; ++at) {
      if (at->d_tag == tag) return at->d_un.d_ptr;
    }
    return 0;
  };
  // glibc has added the library's address to these, and musl has not.
  auto address = [&](ElfW(Sxword) tag) {
    return entry(tag) + (entry(tag) < library.dlpi_addr ? library.dlpi_addr : 0);
  };
  if (entry(DT_PLTREL) != DT_RELA) return;
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(address(DT_JMPREL));
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (std::size_t i = 0; i < entry(DT_PLTRELSZ) / sizeof *imports; ++i) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, name)) continue;
    const ElfW(Addr) slot = library.dlpi_addr + imports[i].r_offset;
    void* page = reinterpret_cast<void*>(slot - slot % getpagesize());
    if (mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) == 0) {
      __atomic_store_n(reinterpret_cast<void**>(slot), to, __ATOMIC_RELEASE);
    }
  }
}

int redirect_jaxlib(dl_phdr_info* library, std::size_t, void*) {
  if (!std::strstr(library->dlpi_name, "libjax_common")) return 0;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    if (library->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
    const auto* dynamic =
        reinterpret_cast<const ElfW(Dyn)*>(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr);
    redirect(*library, dynamic, "posix_memalign", reinterpret_cast<void*>(pooled_posix_memalign));
    redirect(*library, dynamic, "free", reinterpret_cast<void*>(pooled_free));
  }
  return 1;
}

}  // namespace
}  // namespace burnjax
#endif

extern "C" __attribute__((visibility("default"))) void burnjax_pool_xla_buffers() {
#if defined(__linux__)
  if (burnjax::kReusesMemory) dl_iterate_phdr(burnjax::redirect_jaxlib, nullptr);
#endif
}
