// Matrices of one width, which count as if they stood one under another.
#ifndef TF_SPARSE_CC_CORE_MATRICES_H_
#define TF_SPARSE_CC_CORE_MATRICES_H_

#include <cstdint>
#include <vector>

#include "cc/core/storage.h"

namespace tf_sparse {

// A bag's rows are summed in float32 this many at a time, and those sums in float64. In float32
// alone the error would grow with the bag's length.
inline constexpr int64_t kBagBlock = 256;

struct Matrix {
  const void* data;
  int64_t rows;
};

struct Matrices {
  int64_t rows() const {
    int64_t total = 0;
    for (const Matrix& part : parts) total += part.rows;
    return total;
  }

  std::vector<Matrix> parts;
  int64_t width = 0;
  Storage storage = Storage::kFloat32;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_MATRICES_H_
