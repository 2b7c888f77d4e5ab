#include "cc/cpu/apply.h"

#include <algorithm>
#include <variant>

#include "cc/cpu/lanes.h"
#include "cc/cpu/merge_rows.h"

namespace tf_sparse {
namespace {

constexpr int64_t kDenseTaskFloats = 1 << 16;
constexpr int64_t kDenseFloatsAhead = 256;

// Updates `count` floats from `offset` on in each of the table's arrays, and prefetches as many
// from `later` on.
template <int N, class Rule>
void UpdateFloats(const Rule rule, const Prologue prologue, const TableView& table, int64_t offset,
                  int64_t count, const float* gradient, int64_t later) {
  static_assert(Rule::kSlots <= kMaxSlots);
  ForEachLanes<N>(0, count, [&](auto lanes, int64_t i) {
    using V = decltype(lanes);
    __builtin_prefetch(table.weights + later + i);
    for (int s = 0; s < Rule::kSlots; ++s) __builtin_prefetch(table.slots[s] + later + i);
    V g = V::Load(gradient + i);
    V w = V::Load(table.weights + offset + i);
    V state[kMaxSlots];
    for (int s = 0; s < Rule::kSlots; ++s) state[s] = V::Load(table.slots[s] + offset + i);
    prologue.Apply(g, w);
    rule.Update(g, w, state);
    w.Store(table.weights + offset + i);
    for (int s = 0; s < Rule::kSlots; ++s) state[s].Store(table.slots[s] + offset + i);
  });
}

template <int N, class Rule>
void UpdateRow(const Rule& rule, const Prologue& prologue, const TableView& table, int64_t row,
               const float* gradient, int64_t later_row) {
  const int64_t offset = row * table.width, later = later_row * table.width;
  if constexpr (Rule::kCountsRows) {
    __builtin_prefetch(table.row_counts + later_row);
    // Unsigned, so that a count of any value is safe to raise.
    const int64_t count = table.row_counts[row] = static_cast<uint64_t>(table.row_counts[row]) + 1;
    UpdateFloats<N>(rule.ForCount(count), prologue, table, offset, table.width, gradient, later);
  } else {
    UpdateFloats<N>(rule, prologue, table, offset, table.width, gradient, later);
  }
}

template <class Rule>
struct UpdateSink {
  void Prefetch(int64_t id) const {
    PrefetchRow(table.weights + id * table.width, table.width);
    for (int s = 0; s < Rule::kSlots; ++s) {
      PrefetchRow(table.slots[s] + id * table.width, table.width);
    }
  }

  template <int N>
  void Take(const MergedRow& row) const {
    Prologue scaled = prologue;
    if (duplicates == Duplicates::kMean) scaled.gradient_scale /= row.occurrences;
    UpdateRow<N>(rule, scaled, table, row.id, row.sum, row.later_id);
  }

  Rule rule;
  Prologue prologue;
  TableView table;
  Duplicates duplicates;
};

// Memory bandwidth bounds this one.
template <class Rule>
void ApplyDenseRule(const Rule& rule, const Prologue& prologue, const TableView& table,
                    const float* gradient, Team& team) {
  // Tasks hold whole rows if the rule counts them, and otherwise ignore the shape.
  const int64_t unit = Rule::kCountsRows ? table.width : 1;
  const int64_t units = Rule::kCountsRows ? table.rows : table.rows * table.width;
  const int64_t per_task = std::max<int64_t>(kDenseTaskFloats / std::max<int64_t>(unit, 1), 1);
  team.ForEach((units + per_task - 1) / per_task, [&](int64_t task) {
    const int64_t begin = task * per_task, end = std::min(begin + per_task, units);
    RunOn(team.isa(), [&](auto lanes) {
      if constexpr (Rule::kCountsRows) {
        for (int64_t row = begin; row < end; ++row) {
          UpdateRow<lanes()>(rule, prologue, table, row, gradient + row * unit,
                             std::min(row + 1, end - 1));
        }
      } else {
        const int64_t later = std::min(begin + kDenseFloatsAhead, units - (end - begin));
        UpdateFloats<lanes()>(rule, prologue, table, begin, end - begin, gradient + begin, later);
      }
    });
  });
}

}  // namespace

void ApplyRows(const AnyRule& any_rule, const Prologue& prologue, const TableView& table,
               const SortedIds& ids, const float* gradients, Duplicates duplicates, Team& team) {
  const MergePlan plan(ids, table.width);
  std::visit(
      [&](auto rule) {
        const UpdateSink<decltype(rule)> sink{rule, prologue, table, duplicates};
        MergeRows(ids, plan, gradients, table.width, sink, team);
      },
      any_rule);
}

void ApplyDense(const AnyRule& any_rule, const Prologue& prologue, const TableView& table,
                const float* gradient, Team& team) {
  std::visit([&](auto rule) { ApplyDenseRule(rule, prologue, table, gradient, team); }, any_rule);
}

}  // namespace tf_sparse
