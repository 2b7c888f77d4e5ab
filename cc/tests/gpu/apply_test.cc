// The GPU core's updates, against the documented rules in float64.

#include "cc/cpu/apply.h"

#include <cmath>
#include <string>

#include "cc/core/rule_info.h"
#include "cc/tests/gpu/fixtures.h"

namespace tf_sparse::gpu {
namespace {

constexpr double kRate = 0.1, kScale = 0.5, kDecay = 0.25, kL2 = 0.125;
// Adam reads four; Adagrad the first two as its epsilons, momentum the first, and FTRL all.
constexpr double kHyper[] = {0.9, 0.99, 1e-3, 3, 0.25};
constexpr const char* kRules[] = {
    "adam",     "amsgrad",  "adam_per_row", "amsgrad_per_row", "adagrad", "adagrad_row_wise", "sgd",
    "momentum", "nesterov", "ftrl",         "ftrl_power"};

struct Table {
  Table(int64_t rows, int64_t width, int offset = 0)
      : rows(rows), width(width), squares(Floats(rows)), counts(std::vector<int64_t>(rows, 4)) {
    for (int i = 0; i <= kMaxSlots; ++i) arrays.emplace_back(Floats(rows * width), offset);
  }

  TableView View(const std::string& rule) const {
    const bool sums = FindRule(rule)->row_state == RowState::kFloat;
    return {rows,
            width,
            arrays[0].data(),
            {arrays[1].data(), arrays[2].data(), arrays[3].data()},
            sums ? static_cast<void*>(squares.data()) : counts.data()};
  }

  std::vector<std::vector<double>> Snapshot() const {
    std::vector<std::vector<double>> all;
    for (const auto& array : arrays) all.emplace_back(array.data(), array.data() + array.size());
    all.emplace_back(squares.data(), squares.data() + rows);
    all.emplace_back(counts.data(), counts.data() + rows);
    return all;
  }

  int64_t rows, width;
  std::vector<Array<float>> arrays;
  Array<float> squares;
  Array<int64_t> counts;
};

// On a Snapshot. `g` is the row's merged gradient.
void ReferenceStep(const std::string& rule, std::vector<std::vector<double>>& all, int64_t row,
                   std::vector<double> g) {
  const int64_t width = g.size();
  const auto [b1, b2, epsilon, step, beta] = kHyper;
  const bool per_row = rule.find("per_row") != rule.npos;
  const double t = per_row ? ++all[5][row] : step;
  for (int64_t i = 0; i < width; ++i) {
    g[i] = g[i] * kScale + kL2 * (all[0][row * width + i] *= 1 - kRate * kDecay);
    if (rule == "adagrad_row_wise") all[4][row] += g[i] * g[i] / width;
  }
  for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
    double &w = all[0][at], &m = all[1][at], &v = all[2][at], &most = all[3][at];
    if (rule == "sgd") {
      w -= kRate * g[i];
    } else if (rule == "momentum" || rule == "nesterov") {
      m = b1 * m - kRate * g[i];
      w += rule == "momentum" ? m : b1 * m - kRate * g[i];
    } else if (rule.find("ftrl") == 0) {
      const double power = rule == "ftrl" ? 0.5 : b1, l1 = b2, l2 = epsilon, shrinkage = step;
      const double before = std::pow(m, power), after = std::pow(m += g[i] * g[i], power);
      v += g[i] + 2 * shrinkage * w - (after - before) / kRate * w;
      w = std::abs(v) <= l1 ? 0 : (std::copysign(l1, v) - v) / ((after + beta) / kRate + 2 * l2);
    } else if (rule.find("adagrad") == 0) {
      w -= kRate * g[i] /
           (std::sqrt((rule == "adagrad" ? m += g[i] * g[i] : all[4][row]) + b1) + b2);
    } else {
      m = b1 * m + (1 - b1) * g[i];
      v = b2 * v + (1 - b2) * g[i] * g[i];
      const double u = rule.find("amsgrad") == 0 ? most = std::max(most, v) : v;
      const double c1 = 1 - std::pow(b1, t), c2 = 1 - std::pow(b2, t);
      w -= kRate * m / c1 / (std::sqrt(u / c2) + (per_row ? epsilon : epsilon / std::sqrt(c2)));
    }
  }
}

void CheckNear(const Table& table, const std::vector<std::vector<double>>& expected) {
  const auto actual = table.Snapshot();
  for (size_t i = 0; i < actual.size(); ++i) {
    CHECK(std::equal(actual[i].begin(), actual[i].end(), expected[i].begin(), Near));
  }
}

const Report& Apply(TestQueue& queue, const std::string& rule, const TableView& table, Indices ids,
                    int64_t count, const Gradient& gradient,
                    Duplicates duplicates = Duplicates::kSum) {
  const SortedIds sorted = Sort(queue, ids, count, table.rows - 1, gradient);
  ApplyRows(queue, FindRule(rule)->make(kRate, kHyper), Prologue::Make(kRate, kScale, kDecay, kL2),
            table, sorted, gradient, duplicates);
  queue.Finish();
  return *sorted.report;
}

// With picks, the ids share the rows of two matrices.
enum Form { kRows, kPicked, kPickedAndScaled };

void CheckRows(const std::string& rule, const std::vector<int64_t>& ids, int64_t rows,
               int64_t width, int offset, Form form, Duplicates duplicates) {
  const bool picked = form != kRows, scaled = form == kPickedAndScaled;
  const int64_t count = ids.size(), upper = picked ? 7 : count, lower = picked ? 13 : 0;
  const Table table(rows, width, offset);
  const Array<float> first(ExactFloats(upper * width), offset), second(ExactFloats(lower * width));
  const Array<int32_t> picks(count);
  const Array<float> scales(count);
  std::vector<std::vector<double>> sums(rows), expected = table.Snapshot();
  std::vector<int64_t> occurrences(rows);
  for (int64_t i = 0; i < count; ++i) {
    const int32_t pick = picks[i] = picked ? generator() % 20 : i;
    scales[i] = scaled ? 0.5f * (generator() % 4) : 1;
    const float* const row = pick < upper ? &first[pick * width] : &second[(pick - upper) * width];
    sums[ids[i]].resize(width);
    ++occurrences[ids[i]];
    for (int64_t column = 0; column < width; ++column)
      sums[ids[i]][column] += row[column] * scales[i];
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (double& sum : sums[row]) sum /= duplicates == Duplicates::kMean ? occurrences[row] : 1;
    if (occurrences[row] > 0) ReferenceStep(rule, expected, row, sums[row]);
  }
  const Gradient gradient{{{{first.data(), upper}, {nullptr, 0}, {second.data(), lower}}, width},
                          picked ? picks.data() : nullptr,
                          scaled ? scales.data() : nullptr};
  const Array<int64_t> device_ids(ids);
  TestQueue queue;
  CHECK(Apply(queue, rule, table.View(rule), device_ids.data(), count, gradient, duplicates)
            .bad_position == Report::kNone);
  CheckNear(table, expected);
}

TEST(EveryRuleAtOddWidthsAndOnUnalignedRows) {
  int variant = 0;
  for (const char* rule : kRules) {
    for (int64_t width : {1, 3, 4, 8, 24, 50, 128, 132, 385}) {
      for (int offset : {0, 1}) {
        ++variant;
        CheckRows(rule, SkewedIds(200, 39), 41, width, offset, static_cast<Form>(variant % 3),
                  variant % 5 < 2 ? Duplicates::kMean : Duplicates::kSum);
      }
    }
  }
}

TEST(OneHotIdAcrossWindowsOfEveryLevel) {
  std::vector<int64_t> ids(70001, 5);
  ids.insert(ids.end(), 1100, 2);
  ids.insert(ids.end(), 33, 7);
  std::shuffle(ids.begin(), ids.end(), generator);
  for (Form form : {kPicked, kPickedAndScaled})
    CheckRows("adagrad_row_wise", ids, 9, 8, 0, form, Duplicates::kMean);
  CheckRows("sgd", std::vector<int64_t>(1 << 15, 0), 1, 3, 0, kRows, Duplicates::kSum);
}

TEST(AMillionIds) {
  CheckRows("adam", SkewedIds(1000000, (1 << 17) - 1), 1 << 17, 4, 0, kRows, Duplicates::kMean);
}

TEST(DenseGradients) {
  for (const char* rule : kRules) {
    for (const auto& [rows, width] : {std::pair{1, 1}, {301, 1}, {6, 50}, {3, 769}, {9, 64}}) {
      const Table table(rows, width, rows == 9);
      const Array<float> gradient(Floats(rows * width));
      auto expected = table.Snapshot();
      for (int64_t row = 0; row < rows; ++row) {
        ReferenceStep(rule, expected, row,
                      {&gradient[row * width], gradient.data() + (row + 1) * width});
      }
      TestQueue queue;
      ApplyDense(queue, FindRule(rule)->make(kRate, kHyper),
                 Prologue::Make(kRate, kScale, kDecay, kL2), table.View(rule), gradient.data());
      queue.Finish();
      CheckNear(table, expected);
    }
  }
}

// The CPU's conversions are tested on every value. Without a sum over the row, the arithmetic and
// the random bits are the same.
TEST(HalfTablesGetTheBitsThatTheCpuGives) {
  for (Storage storage : {Storage::kFloat16, Storage::kBfloat16}) {
    for (const auto& [width, offset] : {std::pair{7, 0}, {64, 0}, {64, 2}}) {
      const std::vector<uint16_t> start(50 * width, 0x3C00);
      const Array<int64_t> ids(SkewedIds(300, 49));
      const Array<float> values(ExactFloats(300 * width)), state(std::vector<float>(50 * width));
      const Array<uint16_t> weights(start, offset);
      TableView table{50,
                      width,
                      weights.data(),
                      {state.data()},
                      nullptr,
                      storage,
                      RoundingNoise::Make(1, 2, 3, 4)};
      TestQueue queue;
      Apply(queue, "adagrad", table, ids.data(), 300, {{{{values.data(), 300}}, width}});

      std::vector<uint16_t> expected = start;
      std::vector<float> expected_state(50 * width);
      table.weights = expected.data();
      table.slots[0] = expected_state.data();
      Team team(1, nullptr);
      tf_sparse::SortedIds sorted;
      sorted.Sort(ids.data(), 300, 49, team);
      tf_sparse::ApplyRows(Adagrad(kRate, kHyper), Prologue::Make(kRate, kScale, kDecay, kL2),
                           table, sorted, {values.data(), 300, width}, Duplicates::kSum, team);
      CHECK(expected != start && weights.values() == expected && state.values() == expected_state);
    }
  }
}

TEST(TheSameBitsInEveryRun) {
  const Array<int64_t> ids(SkewedIds(40000, 99));
  const Array<float> values(Floats(40000 * 8));
  const auto run = [&] {
    const Array<float> weights(std::vector<float>(100 * 8));
    TestQueue queue;
    Apply(queue, "sgd", {100, 8, weights.data()}, ids.data(), 40000,
          {{{{values.data(), 40000}}, 8}});
    return weights.values();
  };
  CHECK(run() == run());
}

// Neither half of a later bad id, however small, may get into the report.
TEST(TheFirstBadIdIsReportedWhole) {
  for (int64_t max_id : {int64_t{9}, int64_t{1} << 40}) {
    for (int64_t bad : {int64_t{-1}, INT64_MIN, INT64_MAX, int64_t{0x123456700000005}}) {
      const Array<int64_t> ids(std::vector<int64_t>(3000, int64_t{1} << 41));
      std::fill_n(ids.data(), 700, 9);
      ids[700] = bad;
      TestQueue queue;
      const Report* report = Sort(queue, ids.data(), 3000, max_id, {}).report;
      queue.Finish();
      CHECK(report->bad_position == 700 && report->bad_id() == bad);
    }
  }
}

TEST(BadInputWritesNothing) {
  const Table table(10, 8);
  const auto before = table.Snapshot();
  const Array<float> values(Floats(5000 * 8));
  const Array<int32_t> ids(std::vector<int32_t>(5000, 9)), picks(std::vector<int32_t>(5000, 3));
  const Gradient gradient{{{{values.data(), 5000}}, 8}, picks.data()};
  const TableView view = table.View("adam_per_row");
  for (int32_t bad : {-1, 5000, INT32_MIN}) {
    TestQueue queue;
    ids[4000] = ids[4999] = bad;
    const Report& report = Apply(queue, "adam_per_row", view, ids.data(), 5000, gradient);
    CHECK(report.bad_position == 4000 && report.bad_id() == bad);
    ids[4000] = ids[4999] = 0;
    picks[77] = bad;
    CHECK(Apply(queue, "adam_per_row", view, ids.data(), 5000, gradient).bad_index == 77);
    picks[77] = 0;
  }
  for (size_t allocations = 0; allocations < 6; ++allocations) {
    TestQueue queue(allocations);
    ApplyRows(queue, Sgd(1, nullptr), {}, view, Sort(queue, ids.data(), 5000, 9, gradient),
              gradient, Duplicates::kSum);
    queue.Mark()();
    CHECK(queue.error() == "out of memory");
  }
  CHECK(table.Snapshot() == before);
}

}  // namespace
}  // namespace tf_sparse::gpu
