#include "cc/cpu/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

namespace tf_sparse {

#ifdef MADV_HUGEPAGE
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
constexpr size_t kMinBytes = 4 * kHugePage;
constexpr int kMadviseCollapse = 25;  // Linux 6.1; older C libraries lack the name

bool Allowed() {
  const char* setting = std::getenv("TF_SPARSE_HUGE_PAGES");
  if (setting != nullptr && std::string(setting) == "0") return false;
  // MADV_COLLAPSE would ignore "never".
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

}  // namespace

void UseHugePages(void* data, size_t bytes) {
  if (bytes < kMinBytes) return;
  static const bool allowed = Allowed();
  if (!allowed) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  // Both are advice: failure leaves ordinary pages.
  if (madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE) == 0) {
    madvise(reinterpret_cast<void*>(begin), end - begin, kMadviseCollapse);
  }
}
#else
void UseHugePages(void*, size_t) {}
#endif

}  // namespace tf_sparse
