#include "cc/cpu/apply.h"

#include <algorithm>
#include <variant>

#include "cc/cpu/half_rows.h"
#include "cc/cpu/lane_sum.h"
#include "cc/cpu/lanes.h"
#include "cc/cpu/merge_rows.h"

namespace tf_sparse {
namespace {

constexpr int64_t kDenseTaskFloats = 1 << 16;
constexpr int64_t kDenseFloatsAhead = 256;
// A half-precision row is widened this many elements at a time.
constexpr int64_t kTileFloats = 512;

// Updates `count` weights, and as many floats from `offset` on in each slot. Prefetches as many
// elements from `later` on.
template <int N, class Rule>
void UpdateFloats(const Rule rule, const Prologue prologue, const TableView& table, float* weights,
                  int64_t offset, int64_t count, const float* gradient, int64_t later) {
  static_assert(Rule::kSlots <= kMaxSlots);
  const int64_t bytes = ElementBytes(table.storage);
  const char* const later_weights = static_cast<const char*>(table.weights) + later * bytes;
  ForEachLanes<N>(0, count, [&](auto lanes, int64_t i) {
    using V = decltype(lanes);
    __builtin_prefetch(later_weights + i * bytes);
    for (int s = 0; s < Rule::kSlots; ++s) __builtin_prefetch(table.slots[s] + later + i);
    V g = V::Load(gradient + i);
    V w = V::Load(weights + i);
    V state[kMaxSlots];
    for (int s = 0; s < Rule::kSlots; ++s) state[s] = V::Load(table.slots[s] + offset + i);
    prologue.Apply(g, w);
    rule.Update(g, w, state);
    w.Store(weights + i);
    for (int s = 0; s < Rule::kSlots; ++s) state[s].Store(table.slots[s] + offset + i);
  });
}

template <class Rule>
struct RowUpdater {
  // Calls visit(weights in float32, column, count) over the row, and keeps changes if `writes`.
  template <class Visit>
  void InTiles(int64_t row, bool writes, const Visit& visit) const {
    const bool half = table.storage != Storage::kFloat32;
    float tile[kTileFloats];
    float* const weights = half ? tile : static_cast<float*>(table.weights) + row * table.width;
    for (int64_t column = 0, count; column < table.width; column += count) {
      count = half ? std::min(table.width - column, kTileFloats) : table.width;
      if (half) WidenRow(table, row, column, count, tile, isa);
      visit(weights, column, count);
      if (half && writes) NarrowRow(table, row, column, count, tile, isa);
    }
  }

  // Returns the mean square of the gradient that the rule will see.
  template <int N>
  float MeanSquare(const Prologue prologue, int64_t row, const float* gradient) const {
    LaneSum<N> sum;
    InTiles(row, false, [&](const float* weights, int64_t column, int64_t count) {
      sum.Add(count, [&](auto lanes, int64_t i) {
        auto g = decltype(lanes)::Load(gradient + column + i), w = lanes.Load(weights + i);
        prologue.Apply(g, w);
        return g * g;
      });
    });
    return sum.Total() / table.width;
  }

  // Returns the rule as it applies to this row, after advancing the row's state if it has one.
  template <int N>
  auto RuleFor(const Prologue& prologue, int64_t row, const float* gradient, int64_t later) const {
    if constexpr (Rule::kRowState != RowState::kNone) {
      auto* const states = static_cast<RowValue<Rule>*>(table.row_states);
      __builtin_prefetch(states + later);
      const float mean = Rule::kNeedsMeanSquare ? MeanSquare<N>(prologue, row, gradient) : 0;
      return rule.ForRow(states[row] = Rule::Advance(states[row], mean));
    } else {
      return rule;
    }
  }

  template <int N>
  void Update(int64_t row, const float* gradient, int64_t later_row, int64_t divisor = 1) const {
    Prologue scaled = prologue;
    if (divisor != 1) scaled.gradient_scale /= divisor;
    const auto row_rule = RuleFor<N>(scaled, row, gradient, later_row);
    InTiles(row, true, [&](float* weights, int64_t column, int64_t count) {
      UpdateFloats<N>(row_rule, scaled, table, weights, row * table.width + column, count,
                      gradient + column, later_row * table.width + column);
    });
  }

  Rule rule;
  Prologue prologue;
  TableView table;
  Isa isa;
};

template <class Rule>
struct UpdateSink {
  static constexpr int kArrays = 1 + Rule::kSlots;
  static constexpr bool kMayTakeColumns = Rule::kRowState == RowState::kNone;

  void Prefetch(int64_t id) const {
    const TableView& table = updater.table;
    const int64_t row_bytes = table.width * ElementBytes(table.storage);
    PrefetchBytes(static_cast<const char*>(table.weights) + id * row_bytes, row_bytes);
    for (int s = 0; s < Rule::kSlots; ++s) {
      PrefetchBytes(table.slots[s] + id * table.width, table.width * sizeof(float));
    }
  }

  template <int N>
  void Take(const MergedRow& row) const {
    updater.template Update<N>(row.id, row.sum, row.later_id,
                               duplicates == Duplicates::kMean ? row.occurrences : 1);
  }

  bool TakesColumns() const {
    const TableView& table = updater.table;
    return table.width == 1 && RowsMeanNothing<Rule>(table) && duplicates == Duplicates::kSum;
  }

  float* Array(int a) const {
    return a == 0 ? static_cast<float*>(updater.table.weights) : updater.table.slots[a - 1];
  }

  void PrefetchScalars(int64_t id) const {
    for (int a = 0; a < kArrays; ++a) __builtin_prefetch(Array(a) + id);
  }

  // Copies the rows out, updates them as one, and copies them back.
  template <int N>
  void TakeColumn(const MergedColumn& column) const {
    float arrays[1 + kMaxSlots][MergedColumn::kMost];
    for (int a = 0; a < kArrays; ++a) {
      for (int64_t i = 0; i < column.size; ++i) arrays[a][i] = Array(a)[column.ids[i]];
    }
    const TableView row{1, column.size, arrays[0], {arrays[1], arrays[2], arrays[3]}};
    UpdateFloats<N>(updater.rule, updater.prologue, row, arrays[0], 0, column.size, column.sums, 0);
    for (int a = 0; a < kArrays; ++a) {
      for (int64_t i = 0; i < column.size; ++i) Array(a)[column.ids[i]] = arrays[a][i];
    }
  }

  RowUpdater<Rule> updater;
  Duplicates duplicates;
};

// Updates every row of the table. Memory bandwidth bounds this loop.
template <class Rule>
void ApplyDenseRule(const Rule& rule, const Prologue& prologue, const TableView& table,
                    const float* gradient, Team& team) {
  const bool by_row = !RowsMeanNothing<Rule>(table);
  const int64_t unit = by_row ? table.width : 1;
  const int64_t units = by_row ? table.rows : table.rows * table.width;
  const int64_t per_task = std::max<int64_t>(kDenseTaskFloats / std::max<int64_t>(unit, 1), 1);
  team.ForEach((units + per_task - 1) / per_task, [&](int64_t task) {
    const int64_t begin = task * per_task, end = std::min(begin + per_task, units);
    RunOn(team.isa(), [&](auto lanes) {
      if (by_row) {
        const RowUpdater<Rule> updater{rule, prologue, table, team.isa()};
        for (int64_t row = begin; row < end; ++row) {
          updater.template Update<lanes()>(row, gradient + row * unit, std::min(row + 1, end - 1));
        }
      } else if constexpr (Rule::kRowState == RowState::kNone) {
        const int64_t later = std::min(begin + kDenseFloatsAhead, units - (end - begin));
        UpdateFloats<lanes()>(rule, prologue, table, static_cast<float*>(table.weights) + begin,
                              begin, end - begin, gradient + begin, later);
      }
    });
  });
}

}  // namespace

void ApplyRows(const AnyRule& any_rule, const Prologue& prologue, const TableView& table,
               const SortedIds& ids, const Gradient& gradient, Duplicates duplicates, Team& team) {
  const MergePlan plan(ids, table.width);
  std::visit(
      [&](auto rule) {
        const UpdateSink<decltype(rule)> sink{{rule, prologue, table, team.isa()}, duplicates};
        MergeRows(ids, plan, gradient, sink, team);
      },
      any_rule);
}

void ApplyDense(const AnyRule& any_rule, const Prologue& prologue, const TableView& table,
                const float* gradient, Team& team) {
  std::visit([&](auto rule) { ApplyDenseRule(rule, prologue, table, gradient, team); }, any_rule);
}

}  // namespace tf_sparse
