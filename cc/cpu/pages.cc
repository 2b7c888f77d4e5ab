#include "cc/cpu/pages.h"

#include <sys/mman.h>

#include <cstdint>

#include "cc/cpu/huge_pages.h"

namespace tf_sparse {
namespace {

constexpr size_t kHeaderBytes = 64;  // which hold the mapping's size
// These stay in small pages, or a table with a few keys would take 2 MiB for each of its arrays.
constexpr size_t kSmallBytes = 1 << 20;

}  // namespace

void* ReservePages(size_t bytes) {
  if (bytes > SIZE_MAX - kHeaderBytes) return nullptr;
  const size_t size = bytes + kHeaderBytes;
  void* const mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* const start = static_cast<char*>(mapping);
  if (size > kSmallBytes) UseHugePages(start + kSmallBytes, size - kSmallBytes);
  *static_cast<size_t*>(mapping) = size;
  return start + kHeaderBytes;
}

void ReleasePages(void* pages) {
  if (pages == nullptr) return;
  void* const mapping = static_cast<char*>(pages) - kHeaderBytes;
  munmap(mapping, *static_cast<size_t*>(mapping));
}

}  // namespace tf_sparse
