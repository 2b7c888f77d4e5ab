// The GPU core. Each function enqueues work and returns at once. Pointers are to device memory.
// No function may be given an empty list of ids or an empty table.
#ifndef TF_SPARSE_CC_GPU_GPU_H_
#define TF_SPARSE_CC_GPU_GPU_H_

#include <cstdint>

#include "cc/core/matrices.h"
#include "cc/core/row_write.h"
#include "cc/core/rules.h"
#include "cc/core/step.h"
#include "cc/gpu/queue.h"

namespace tf_sparse::gpu {

// A vector of int32 or int64.
struct Indices {
  Indices(const int32_t* data) : data(const_cast<int32_t*>(data)), wide(false) {}
  Indices(const int64_t* data) : data(const_cast<int64_t*>(data)), wide(true) {}

  TF_SPARSE_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  TF_SPARSE_HOST_DEVICE void Set(int64_t i, int64_t value) const {
    if (wide) static_cast<int64_t*>(data)[i] = value;
    if (!wide) static_cast<int32_t*>(data)[i] = value;
  }

  void* data;
  bool wide;
};

// The gradient of the id at position p is row picks[p] of the matrices, times scales[p].
struct Gradient {
  Matrices matrices;
  const int32_t* picks = nullptr;  // null: row p
  const float* scales = nullptr;   // null: 1
};

// Checked ids, as the sort keeps them: in uint32 if the largest allowed id fits, else in uint64.
struct SortKeys {
  TF_SPARSE_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const uint64_t*>(data)[i] : static_cast<const uint32_t*>(data)[i];
  }

  const void* data;
  bool wide;
};

// Ids in order, and among equal ones in order of position.
struct SortedIds {
  SortKeys ids;
  // Where each stood. If the gradient has picks but no scales, these are its picks instead, which
  // saves a scattered read for each id.
  const int32_t* origins;
  int64_t count;
  Report* report;
  const int64_t* ordinals = nullptr;  // from 1, of each one's value among the distinct ones
};

// Checks that the ids are in [0, max_id] and that the gradient's picks, if any, are in range.
// If the report says otherwise, nothing that is given the result writes anything. Whatever takes
// the result and a gradient must get this same gradient.
SortedIds Sort(Queue& queue, Indices ids, int64_t count, int64_t max_id, const Gradient& gradient);

// Updates the rows that `ids` names, each once.
void ApplyRows(Queue& queue, const AnyRule& rule, const Prologue& prologue, const TableView& table,
               const SortedIds& ids, const Gradient& gradient, Duplicates duplicates);

void ApplyDense(Queue& queue, const AnyRule& rule, const Prologue& prologue, const TableView& table,
                const float* gradient);

void WriteRows(Queue& queue, const RowWrite& write);

// Fills in the ordinals, and the report's number of distinct ids.
void CountDistinct(Queue& queue, SortedIds* ids);

// After CountDistinct: the ascending ids, how often each occurs, and the sum of its rows.
void WriteMerged(Queue& queue, const SortedIds& ids, const Gradient& gradient, Indices distinct,
                 int64_t* counts, float* sums);

// After CountDistinct: the ascending ids, and for each given id its place among them. Sort must
// have been given no picks.
void WritePlaces(Queue& queue, const SortedIds& ids, int64_t* distinct, int32_t* places);

// As Pool in cpu/pool.h, except that `count` may be 0. What that refuses is in the report.
Report* Pool(Queue& queue, const Matrices& table, Indices rows, const int32_t* bags,
             const float* scales, int64_t count, const Matrices& sums);

// As Score in cpu/score.h. What that refuses is in the report.
Report* Score(Queue& queue, const Matrices& table, Indices rows, Matrix queries,
              const int32_t* picks, int64_t count, float* scores);

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_GPU_H_
