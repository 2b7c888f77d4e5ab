// Some rows to overwrite in an array, on any device.
#ifndef TF_SPARSE_CC_CORE_ROW_WRITE_H_
#define TF_SPARSE_CC_CORE_ROW_WRITE_H_

#include <cstdint>

namespace tf_sparse {

// The ids must be distinct. One that is no row of the array is passed over.
struct RowWrite {
  void* array;
  int64_t rows, width;
  int element_bytes;  // 2, 4 or 8
  const int64_t* ids;
  int64_t count;
  const void* values;  // a row for each id, unless `repeats`
  bool repeats;        // whether `values` is one element, for all the rows
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_ROW_WRITE_H_
