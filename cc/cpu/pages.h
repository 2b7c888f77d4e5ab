// Address space that reads as zeros, and takes memory only where it is written.
#ifndef TF_SPARSE_CC_CPU_PAGES_H_
#define TF_SPARSE_CC_CPU_PAGES_H_

#include <cstddef>
#include <memory>
#include <new>

namespace tf_sparse {

// Returns zeros that are aligned to a cache line, or null if the address space has run out.
void* ReservePages(size_t bytes);
void ReleasePages(void* pages);

struct PagesReleaser {
  void operator()(void* pages) const { ReleasePages(pages); }
};

template <class T>
using Pages = std::unique_ptr<T[], PagesReleaser>;

template <class T>
Pages<T> MakePages(size_t count) {
  void* const pages = ReservePages(count * sizeof(T));
  if (pages == nullptr) throw std::bad_alloc();
  return Pages<T>(static_cast<T*>(pages));
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_PAGES_H_
