// Reads and sums gradient rows in the order of their sorted ids.
#ifndef TF_SPARSE_CC_CPU_GRADIENT_READER_H_
#define TF_SPARSE_CC_CPU_GRADIENT_READER_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "cc/cpu/isa.h"
#include "cc/cpu/merge_plan.h"
#include "cc/cpu/sort_ids.h"
#include "cc/cpu/stacked_rows.h"
#include "cc/cpu/sum_rows.h"

namespace tf_sparse {

// The gradient of the id at position p is row picks[p] of `rows`, times scales[p]. So the ids of a
// bag share its row, and the matrix with a row for each id need never exist.
struct Gradient {
  Gradient(const float* values, int64_t count, int64_t width) : rows({{values, count}}, width) {}
  Gradient(StackedRows rows, const int32_t* picks, const float* scales)
      : rows(std::move(rows)), picks(picks), scales(scales) {}

  // SortedIds::Sort for this gradient's ids. Call it once: unless the scales need positions, the
  // picks move into the entries, which saves a random read for each.
  template <class Index>
  int64_t Sort(const Index* ids, int64_t count, int64_t max_id, Team& team, SortedIds* sorted) {
    const std::vector<int64_t> cuts = Cuts(count);
    return sorted->Sort(ids, count, max_id, team, cuts,
                        scales ? nullptr : std::exchange(picks, nullptr));
  }

  // Where the ids pass from one matrix to the next, if the picks ascend.
  std::vector<int64_t> Cuts(int64_t count) const;

  StackedRows rows;
  const int32_t* picks = nullptr;  // null: row p
  const float* scales = nullptr;   // null: 1
};

class GradientReader {
 public:
  // Finds the gradient rows of `count` entries, which may be at most kMaxSpan.
  GradientReader(const Entry* entries, int64_t count, const Gradient& gradient, Isa isa);

  // The sum of rows [begin, end): in `scratch`, or where it lies if there is nothing to compute.
  const float* Sum(int64_t begin, int64_t end, float* scratch) const {
    if (end - begin == 1 && !scaled_) {
      PrefetchBytes(rows_[begin + ahead_], width_ * sizeof(float));
      return rows_[begin];
    }
    Write(begin, end, scratch);
    return scratch;
  }

  // Writes the sum of rows [begin, end). If it were inline, every rule would be compiled with a
  // copy for every width.
  void Write(int64_t begin, int64_t end, float* sum) const;

  // The same sum, with the same bits, for rows of width 1.
  float SumOfScalars(int64_t begin, int64_t end) const {
    float sum = 0;
    for (int64_t i = begin; i < end; ++i) {
      __builtin_prefetch(rows_[i + ahead_]);
      const float term = scaled_ ? *rows_[i] * scales_[i] : *rows_[i];
      sum = i == begin ? term : sum + term;
    }
    return sum;
  }

 private:
  const int64_t width_, ahead_;
  const bool scaled_;
  const Isa isa_;
  const float* rows_[kMaxSpan + kMaxRowsAhead];
  float scales_[kMaxSpan];
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_GRADIENT_READER_H_
