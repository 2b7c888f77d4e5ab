// Merges each id's gradient rows and applies the rule, in one kernel. Bandwidth should bound it.

#include <variant>

#include "cc/gpu/gpu.h"
#include "cc/gpu/merge.h"

namespace tf_sparse::gpu {
namespace {

template <class Rule, int V>
struct RowUpdater {
  TF_SPARSE_DEVICE void* Weights(int64_t row) const {
    return static_cast<char*>(table.weights) + row * table.width * ElementBytes(table.storage);
  }

  TF_SPARSE_DEVICE void StoreWeights(const Floats<V>& w, int64_t row, int64_t column) const {
    if (table.storage == Storage::kFloat32) return w.Store(Weights(row), column);
    const uint32_t of_row = table.noise.OfRow(row);
    Pack<uint16_t, V> halves;
    for (int k = 0; k < V; ++k) {
      const uint32_t noise = RoundingNoise::OfColumn(of_row, column + k);
      halves.at[k] = table.storage == Storage::kFloat16 ? Float16::Narrow(w.at[k], noise)
                                                        : Bfloat16::Narrow(w.at[k], noise);
    }
    halves.Store(Weights(row), column);
  }

  // Of the gradient that the rule will see. Summing that twice is the price of any width.
  template <class GradientAt>
  TF_SPARSE_DEVICE float MeanSquare(const Group& group, const Prologue& scaled, int64_t row,
                                    const GradientAt& gradient) const {
    const float total = group.Sum([&](int lane) {
      float sum = 0;
      ForColumns<V>(group, lane, table.width, [&](int64_t column) {
        Floats<V> w = LoadStored<V>(Weights(row), column, table.storage), g = gradient(column);
        for (int k = 0; k < V; ++k) {
          scaled.Apply(g.at[k], w.at[k]);
          sum += g.at[k] * g.at[k];
        }
      });
      return sum;
    });
    return total / table.width;
  }

  template <class RowRule, class GradientAt>
  TF_SPARSE_DEVICE void Write(const Group& group, const RowRule& row_rule, const Prologue& scaled,
                              int64_t row, const GradientAt& gradient) const {
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, table.width, [&](int64_t column) {
        // Loaded first, so that they are on their way while the gradient is summed.
        Floats<V> w = LoadStored<V>(Weights(row), column, table.storage), slots[kMaxSlots];
        const int64_t offset = row * table.width + column;
        for (int s = 0; s != Rule::kSlots; ++s) slots[s] = Floats<V>::Load(table.slots[s], offset);
        Floats<V> g = gradient(column);
        for (int k = 0; k < V; ++k) {
          float state[kMaxSlots];
          for (int s = 0; s != Rule::kSlots; ++s) state[s] = slots[s].at[k];
          scaled.Apply(g.at[k], w.at[k]);
          row_rule.Update(g.at[k], w.at[k], state);
          for (int s = 0; s != Rule::kSlots; ++s) slots[s].at[k] = state[s];
        }
        StoreWeights(w, row, column);
        for (int s = 0; s != Rule::kSlots; ++s) slots[s].Store(table.slots[s], offset);
      });
    });
  }

  // gradient(column) gives a pack, which is yet to be divided by `divisor`.
  template <class GradientAt>
  TF_SPARSE_DEVICE void Update(const Group& group, int64_t row, int64_t divisor,
                               const GradientAt& gradient) const {
    Prologue scaled = prologue;
    if (divisor != 1) scaled.gradient_scale /= divisor;
    if constexpr (Rule::kRowState != RowState::kNone) {
      auto* const states = static_cast<RowValue<Rule>*>(table.row_states);
      const float mean = Rule::kNeedsMeanSquare ? MeanSquare(group, scaled, row, gradient) : 0;
      const auto state = group.Once<RowValue<Rule>>(
          [&] { return states[row] = Rule::Advance(states[row], mean); });
      Write(group, rule.ForRow(state), scaled, row, gradient);
    } else {
      Write(group, rule, scaled, row, gradient);
    }
  }

  Rule rule;
  Prologue prologue;
  TableView table;
};

template <class Rule, int V>
struct UpdateRuns {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const SortedIds& sorted = merger.sorted;
    const int64_t begin = group.index;
    if (Refused(sorted.report) || !StartsRun(sorted, begin)) return;
    const int64_t end = EndOfRun(sorted, begin);
    updater.Update(group, sorted.ids[begin], duplicates == Duplicates::kMean ? end - begin : 1,
                   [&](int64_t column) { return merger.Sum<V>(begin, end, column); });
  }

  RowUpdater<Rule, V> updater;
  Merger merger;
  Duplicates duplicates;
};

template <class Rule, int V>
struct UpdateAll {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const float* const row_gradient = gradient + group.index * updater.table.width;
    updater.Update(group, group.index, 1,
                   [&](int64_t column) { return Floats<V>::Load(row_gradient, column); });
  }

  RowUpdater<Rule, V> updater;
  const float* gradient;
};

bool TableInFours(const TableView& table) {
  Matrices slots{{}, table.width};
  for (const float* slot : table.slots) slots.parts.push_back({slot, table.rows});
  return InFours(slots) && InFours({{{table.weights, table.rows}}, table.width, table.storage});
}

}  // namespace

void ApplyRows(Queue& queue, const AnyRule& any_rule, const Prologue& prologue,
               const TableView& table, const SortedIds& ids, const Gradient& gradient,
               Duplicates duplicates) {
  const Merger merger(queue, ids, gradient);
  const bool in_fours = TableInFours(table) && InFours(gradient.matrices);
  const auto launch = [&](auto rule) {
    LaunchOnRows(queue, ids.count, table.width, in_fours, [&](auto v) {
      return UpdateRuns<decltype(rule), decltype(v)::value>{
          {rule, prologue, table}, merger, duplicates};
    });
  };
  std::visit(launch, any_rule);
}

void ApplyDense(Queue& queue, const AnyRule& any_rule, const Prologue& prologue,
                const TableView& table, const float* gradient) {
  const auto launch = [&](auto rule) {
    TableView shaped = table;
    if (RowsMeanNothing<decltype(rule)>(table)) {  // so each thread gets a pack, whatever the shape
      const int64_t elements = table.rows * table.width;
      shaped.width = elements % 4 == 0 ? 4 : 1;
      shaped.rows = elements / shaped.width;
    }
    const bool in_fours =
        TableInFours(shaped) && InFours({{{gradient, shaped.rows}}, shaped.width});
    LaunchOnRows(queue, shaped.rows, shaped.width, in_fours, [&](auto v) {
      return UpdateAll<decltype(rule), decltype(v)::value>{{rule, prologue, shaped}, gradient};
    });
  };
  std::visit(launch, any_rule);
}

}  // namespace tf_sparse::gpu
