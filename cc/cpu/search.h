// Scores every row of a table against some queries, and keeps the best or counts the better ones.
//
// A score is summed in the order of its columns, so equal rows tie exactly, wherever they lie and
// whichever thread meets them. Memory follows the queries and `k`, and not the table.
#ifndef TF_SPARSE_CC_CPU_SEARCH_H_
#define TF_SPARSE_CC_CPU_SEARCH_H_

#include <cstdint>

#include "cc/core/storage.h"
#include "cc/cpu/key_set.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// kCosine divides by the row's length alone. kSquaredL2 is negated, so that more is always better.
enum class Metric { kDot, kCosine, kSquaredL2 };

// Consecutive rows, and whose they are: those of `keys`, or else of ids at even steps.
struct SearchedRows {
  int64_t size() const { return keys ? keys->size() : places; }
  bool IsUsed(int64_t place) const { return !keys || !(*keys)[place].is_free(); }
  int64_t IdAt(int64_t place) const { return keys ? (*keys)[place].key : first_id + place * step; }
  int64_t PlaceOf(int64_t id) const;  // or -1

  const void* data;
  Storage storage;
  int64_t width, places;
  const KeySet* keys = nullptr;
  int64_t first_id = 0, step = 1;
};

struct Queries {
  const float* data;
  int64_t count;
  Metric metric;
  // Pairs of a query's number, below `count`, and an id that it leaves out. They may repeat.
  const int64_t* excluded = nullptr;
  int64_t excluded_count = 0;
};

inline constexpr int64_t kNoId = -1;

// Writes each query's best `k` ids and scores, best first, and of equals the lower id first. A
// score of NaN or -inf is left out. Where fewer remain, the rest are kNoId and -inf.
void Nearest(const SearchedRows& rows, const Queries& queries, int64_t k, int64_t* ids,
             float* scores, Team& team);

// How a query's label compares with the rows, other than its own and the excluded ones.
struct Standing {
  int64_t better, equal, others;
  int64_t is_here;  // 1 if the label has one of these rows, and its score is not NaN
};

// Takes an id and a row for each query, which may be from another shard.
void Compare(const SearchedRows& rows, const Queries& queries, const int64_t* labels,
             const float* label_rows, Standing* standings, Team& team);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_SEARCH_H_
