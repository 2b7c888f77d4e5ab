// Memory latency bounds this loop, as it does that of pool.cc.

#include "cc/cpu/score.h"

#include <algorithm>

#include "cc/cpu/lane_sum.h"
#include "cc/cpu/pool.h"
#include "cc/cpu/row_addresses.h"

namespace tf_sparse {
namespace {

template <class T>
void ScoreRows(const RowAddresses& rows, const float* queries, const int32_t* picks, int64_t count,
               int64_t width, float* scores, Isa isa) {
  RunOn(isa, [=, now = rows.now(), later = rows.later()](auto lanes) {
    for (int64_t i = 0; i < count; ++i) {
      const T* const row = static_cast<const T*>(now[i]);
      const T* const next = static_cast<const T*>(later[i]);
      const float* const query = queries + picks[i] * width;
      LaneSum<lanes()> sum;
      sum.Add(width, [=](auto some, int64_t column) {
        __builtin_prefetch(next + column);
        return some.Load(row + column) * some.Load(query + column);
      });
      __builtin_prefetch(next + width - 1);
      scores[i] = sum.Total();
    }
  });
}

}  // namespace

template <class Index>
bool Score(const StackedRows& table, const Index* rows, Matrix queries, const int32_t* picks,
           int64_t count, float* scores, Team& team) {
  if (!AllBelow(rows, count, table.rows(), team) || !AllBelow(picks, count, queries.rows, team)) {
    return false;
  }
  const int64_t length = RowsInTask(table.width());
  team.ForEach((count + length - 1) / length, [&](int64_t task) {
    const int64_t begin = task * length, size = std::min(length, count - begin);
    const RowAddresses addresses(table, rows + begin, size, team.isa());
    WithElement(table.storage(), [&](auto element) {
      ScoreRows<decltype(element)>(addresses, static_cast<const float*>(queries.data),
                                   picks + begin, size, table.width(), scores + begin, team.isa());
    });
  });
  return true;
}

template bool Score(const StackedRows&, const int32_t*, Matrix, const int32_t*, int64_t, float*,
                    Team&);
template bool Score(const StackedRows&, const int64_t*, Matrix, const int32_t*, int64_t, float*,
                    Team&);

}  // namespace tf_sparse
