// Finds any row of several matrices.
#ifndef TF_SPARSE_CC_CPU_STACKED_ROWS_H_
#define TF_SPARSE_CC_CPU_STACKED_ROWS_H_

#include <cstdint>
#include <vector>

#include "cc/core/matrices.h"
#include "cc/cpu/buffers.h"

namespace tf_sparse {

class StackedRows {
 public:
  // Finds a row's address, and is small enough to copy into a loop's registers.
  struct View {
    template <class T>
    T* Row(int64_t row) const {
      return reinterpret_cast<T*>(starts ? starts[row] : first + row * row_bytes);
    }

    char* first;
    char* const* starts;  // of each row, if there are several matrices
    int64_t row_bytes;
  };

  // With `listed`, each row's address is stored. Matrices too large for that have no valid `view`.
  StackedRows(const Matrices& all, bool listed = true)
      : StackedRows(all.parts, all.width, all.storage, listed) {}
  StackedRows(const std::vector<Matrix>& matrices, int64_t width,
              Storage storage = Storage::kFloat32, bool listed = true)
      : width_(width), storage_(storage), view_{nullptr, nullptr, width * ElementBytes(storage)} {
    for (const Matrix& matrix : matrices) {
      first_rows_.push_back(rows_);
      rows_ += matrix.rows;
    }
    const auto start = [](Matrix m) { return static_cast<char*>(const_cast<void*>(m.data)); };
    if (!matrices.empty()) view_.first = start(matrices[0]);
    if (width == 0 || matrices.empty() || matrices[0].rows == rows_) return;
    if (!listed) {
      for (const Matrix matrix : matrices) searched_.push_back(start(matrix));
      return;
    }
    starts_ = MakeBuffer<char*>(rows_);
    view_.starts = starts_.get();
    char** next = starts_.get();
    for (const Matrix matrix : matrices) {
      const int64_t row_bytes = view_.row_bytes;
      for (int64_t row = 0; row < matrix.rows; ++row) *next++ = start(matrix) + row * row_bytes;
    }
  }

  // Writes the address of each row.
  template <class Index>
  void Find(const Index* rows, int64_t count, const void** addresses) const {
    const View view = view_;
    if (searched_.empty()) {
      for (int64_t i = 0; i < count; ++i) addresses[i] = view.Row<char>(rows[i]);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      // The search has no branches, which would be mispredicted half the time.
      size_t part = 0;
      for (size_t span = searched_.size(); span > 1; span -= span / 2) {
        part += first_rows_[part + span / 2] <= rows[i] ? span / 2 : 0;
      }
      addresses[i] = searched_[part] + (rows[i] - first_rows_[part]) * view.row_bytes;
    }
  }

  bool is_one_matrix() const { return view_.starts == nullptr && searched_.empty(); }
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
  std::vector<const char*> searched_;  // each matrix, unless the view serves
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_STACKED_ROWS_H_
