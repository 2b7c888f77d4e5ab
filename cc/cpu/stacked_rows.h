// Finds any row of several matrices in constant time.
#ifndef TF_SPARSE_CC_CPU_STACKED_ROWS_H_
#define TF_SPARSE_CC_CPU_STACKED_ROWS_H_

#include <cstdint>
#include <vector>

#include "cc/core/matrices.h"
#include "cc/cpu/buffers.h"

namespace tf_sparse {

class StackedRows {
 public:
  // Small enough to copy into a loop's registers.
  struct View {
    template <class T>
    T* Row(int64_t row) const {
      return reinterpret_cast<T*>(starts ? starts[row] : first + row * row_bytes);
    }

    char* first;
    char* const* starts;  // of each row, if there are several matrices
    int64_t row_bytes;
  };

  StackedRows(const Matrices& all) : StackedRows(all.parts, all.width, all.storage) {}
  StackedRows(const std::vector<Matrix>& matrices, int64_t width,
              Storage storage = Storage::kFloat32)
      : width_(width), storage_(storage), view_{nullptr, nullptr, width * ElementBytes(storage)} {
    for (const Matrix& matrix : matrices) {
      first_rows_.push_back(rows_);
      rows_ += matrix.rows;
    }
    const auto start = [](Matrix m) { return static_cast<char*>(const_cast<void*>(m.data)); };
    if (!matrices.empty()) view_.first = start(matrices[0]);
    if (width == 0 || matrices.empty() || matrices[0].rows == rows_) return;
    starts_ = MakeBuffer<char*>(rows_);
    view_.starts = starts_.get();
    char** next = starts_.get();
    for (const Matrix matrix : matrices) {
      const int64_t row_bytes = view_.row_bytes;
      for (int64_t row = 0; row < matrix.rows; ++row) *next++ = start(matrix) + row * row_bytes;
    }
  }

  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  Storage storage() const { return storage_; }
  View view() const { return view_; }
  const std::vector<int64_t>& first_rows() const { return first_rows_; }

 private:
  int64_t rows_ = 0, width_;
  Storage storage_;
  View view_;
  std::vector<int64_t> first_rows_;
  Buffer<char*> starts_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_STACKED_ROWS_H_
