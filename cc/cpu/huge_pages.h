// Transparent huge pages for tables. With 4 KiB pages nearly every row misses the TLB too.
#ifndef TF_SPARSE_CC_CPU_HUGE_PAGES_H_
#define TF_SPARSE_CC_CPU_HUGE_PAGES_H_

#include <cstddef>

namespace tf_sparse {

// Asks Linux for huge pages under this buffer. Free for pages not yet touched; those in use are
// converted in place, at a cost that follows their size. The contents never change.
//
// Only huge pages that lie wholly inside the buffer are asked for, so neither its neighbours nor
// the memory in use are affected. Does nothing for a small buffer, where the administrator has
// turned huge pages off, or with TF_SPARSE_HUGE_PAGES=0.
void UseHugePages(void* data, size_t bytes);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_HUGE_PAGES_H_
