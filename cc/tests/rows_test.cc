// Sorting, merging and updating, against plain loops over a std::map.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "cc/core/rule_info.h"
#include "cc/cpu/apply.h"
#include "cc/cpu/deduplicate.h"
#include "cc/cpu/huge_pages.h"
#include "cc/tests/check.h"
#include "cc/tests/inputs.h"

namespace tf_sparse {
namespace {

constexpr int64_t kAnyId = std::numeric_limits<int64_t>::max();

struct Sum {
  int64_t count = 0;
  std::vector<double> row;
};

std::map<int64_t, Sum> Sums(const std::vector<int64_t>& ids, const float* rows, int64_t width) {
  std::map<int64_t, Sum> sums;
  for (int64_t id : ids) {
    Sum& sum = sums[id];
    sum.row.resize(width);
    ++sum.count;
    for (double& value : sum.row) value += *rows++;
  }
  return sums;
}

TEST(SortsStablyAtEveryKeyWidth) {
  for (int bits : {0, 1, 5, 12, 13, 24, 25, 31, 32, 33, 63}) {
    for (int64_t count : {0, 1, 7, 1000, 40001}) {
      const std::vector<int64_t> ids = SkewedIds(count, kAnyId >> (63 - bits));
      std::vector<std::pair<int64_t, uint32_t>> expected;
      for (int64_t id : ids) expected.emplace_back(id, expected.size());
      std::sort(expected.begin(), expected.end());
      Team team(3, ScheduleOnNewThread);
      SortedIds sorted;
      CHECK(sorted.Sort(ids.data(), count, kAnyId, team) == -1 && sorted.size() == count);
      for (int64_t i = 0; i < count; ++i) {
        const Entry entry = sorted.entries()[i];
        CHECK(std::pair(sorted.Id(entry.key), entry.position) == expected[i]);
      }
    }
  }
}

TEST(CutsChangeNothing) {
  // Tables in order, one that two features share, one out of order, and a cut in a wrong place.
  std::vector<int64_t> ids, cuts{0, 0, 17};
  const std::pair<int64_t, int64_t> tables[] = {
      {0, 9}, {10, 70000}, {80000, 0}, {90000, 500}, {90000, 500}, {300000, 5000}, {200000, 5000}};
  for (const auto& [first, last] : tables) {
    for (int64_t id : SkewedIds(first == 10 ? 50000 : 3000, last)) ids.push_back(first + id);
    cuts.push_back(ids.size());
  }
  Team team(3, ScheduleOnNewThread);
  SortedIds cut, plain;
  CHECK(cut.Sort(ids.data(), ids.size(), kAnyId, team, cuts) == -1);
  plain.Sort(ids.data(), ids.size(), kAnyId, team);
  CHECK(std::memcmp(cut.entries(), plain.entries(), ids.size() * sizeof(Entry)) == 0);
  ids[5] = -1;
  CHECK(cut.Sort(ids.data(), ids.size(), kAnyId, team, cuts) == 5);
}

TEST(FindsTheFirstBadId) {
  Team team(3, ScheduleOnNewThread);
  for (int32_t bad : {-1, 100, std::numeric_limits<int32_t>::min()}) {
    std::vector<int32_t> ids(30000, 99);
    ids[29000] = ids[29999] = bad;
    CHECK(SortedIds().Sort(ids.data(), 30000, 99, team) == 29000);
    CHECK(SortedIds().Sort(ids.data(), 29000, 99, team) == -1);
    CHECK(SortedIds().Sort(ids.data(), 29000, -1, team) == 0);
  }
}

TEST(OneHotIdIsManyTasks) {
  const std::vector<int64_t> ids(100 * kBlock + 1, 5);
  Team team(1, nullptr);
  SortedIds sorted;
  sorted.Sort(ids.data(), ids.size(), 5, team);
  CHECK(MergePlan(sorted, 64).blocks.size() == 101);
}

TEST(DeduplicatesRunsOfEveryLength) {
  for (int64_t width : kWidths) {
    std::vector<int64_t> ids = SkewedIds(width < 100 ? 9000 : 500, 100000);
    for (int64_t length : {kBlock - 1, kBlock, kBlock + 1, 2 * kBlock, 3 * kBlock + 1}) {
      ids.insert(ids.end(), length, length * 100000);
    }
    std::shuffle(ids.begin(), ids.end(), generator);
    const std::vector<float> rows = Floats(ids.size() * width);
    const std::map<int64_t, Sum> expected = Sums(ids, rows.data(), width);
    for (Isa isa : Isas()) {
      Team team(3, ScheduleOnNewThread, isa);
      SortedIds sorted;
      sorted.Sort(ids.data(), ids.size(), kAnyId, team);
      const Deduplicator deduplicator(sorted, width);
      CHECK(deduplicator.distinct() == static_cast<int64_t>(expected.size()));
      std::vector<int64_t> distinct(expected.size()), counts(expected.size());
      std::vector<float> sums(expected.size() * width);
      deduplicator.Write({rows.data(), sorted.size(), width}, distinct.data(), counts.data(),
                         sums.data(), team);
      int64_t at = 0;
      for (const auto& [id, sum] : expected) {
        CHECK(distinct[at] == id && counts[at] == sum.count);
        for (int64_t i = 0; i < width; ++i) CHECK(Near(sums[at * width + i], sum.row[i]));
        ++at;
      }
      std::vector<int64_t> again(distinct.size());
      std::vector<int32_t> places(ids.size());
      deduplicator.WritePlaces(again.data(), places.data(), team);
      CHECK(again == distinct);
      for (size_t i = 0; i < ids.size(); ++i) CHECK(again[places[i]] == ids[i]);
    }
  }
}

// Each array is exactly its size, so that AddressSanitizer sees any overrun.
struct Table {
  Table(int64_t rows, int64_t width) : width(width), counts(rows) {
    for (auto& array : arrays) array = Floats(rows * width);
  }

  TableView View() {
    return {static_cast<int64_t>(counts.size()),
            width,
            arrays[0].data(),
            {arrays[1].data(), arrays[2].data(), arrays[3].data()},
            counts.data()};
  }

  int64_t width;
  std::vector<float> arrays[1 + kMaxSlots];
  std::vector<int64_t> counts;
};

TEST(AdagradMatchesAPlainLoop) {
  for (int64_t width : kWidths) {
    const std::vector<int64_t> ids = SkewedIds(3000, 499);
    const std::vector<float> rows = Floats(ids.size() * width);
    const Table before(500, width);
    Table after = before;
    Team team(3, ScheduleOnNewThread);
    SortedIds sorted;
    sorted.Sort(ids.data(), ids.size(), 499, team);
    const double epsilons[] = {0.25, 0.5};
    ApplyRows(Adagrad(0.3, epsilons), {}, after.View(), sorted, {rows.data(), 3000, width},
              Duplicates::kMean, team);

    const std::map<int64_t, Sum> sums = Sums(ids, rows.data(), width);
    for (int64_t at = 0; at < 500 * width; ++at) {
      const auto found = sums.find(at / width);
      const double g =
          found == sums.end() ? 0 : found->second.row[at % width] / found->second.count;
      const double h = before.arrays[1][at] + g * g;
      CHECK(Near(after.arrays[1][at], h));
      CHECK(
          Near(after.arrays[0][at], before.arrays[0][at] - 0.3 * g / (std::sqrt(h + 0.25) + 0.5)));
    }
  }
}

// The Python contract suite holds each rule to its reference; this extends that to what it cannot
// run: the sanitizers, and 16 lanes on any processor.
TEST(EveryRuleGivesTheSameBitsOnAnyThreadsAndInstructionSet) {
  for (const char* name : {"adam", "amsgrad_per_row", "adagrad", "adagrad_row_wise", "sgd",
                           "momentum", "nesterov", "ftrl", "ftrl_power"}) {
    const double hyperparameters[] = {0.9, 0.99, 1e-7, 2, 0.5};
    const AnyRule rule = FindRule(name)->make(0.1, hyperparameters);
    const Prologue prologue = Prologue::Make(0.1, 0.5, 0.01, 0.02);
    for (int64_t width : kWidths) {
      const int64_t rows = std::min<int64_t>(140000 / width, 9000);
      const std::vector<int64_t> ids = SkewedIds(2 * rows, rows - 1);
      const std::vector<float> gradient = Floats(ids.size() * width);
      const Table start(rows, width);
      const auto run = [&](int threads, Isa isa) {
        Table table = start;
        Team team(threads, ScheduleOnNewThread, isa);
        SortedIds sorted;
        sorted.Sort(ids.data(), ids.size(), rows - 1, team);
        ApplyRows(rule, prologue, table.View(), sorted, {gradient.data(), 2 * rows, width},
                  Duplicates::kSum, team);
        ApplyDense(rule, prologue, table.View(), gradient.data(), team);
        return table;
      };
      const Table expected = run(1, Isa::kBaseline);
      CHECK(expected.arrays[0] != start.arrays[0]);
      for (Isa isa : Isas()) {
        const Table actual = run(4, isa);
        CHECK(std::equal(actual.arrays, actual.arrays + 1 + kMaxSlots, expected.arrays));
        CHECK(actual.counts == expected.counts);
      }
    }
  }
}

TEST(PickedGradientsSumLikeTheirCopies) {
  for (int64_t width : {3, 64, 200}) {
    const std::vector<int64_t> ids = SkewedIds(6000, 999);
    const std::vector<float> upper = Floats(70 * width), lower = Floats(30 * width);
    const bool scaled = width != 64;
    const std::vector<float> scales =
        scaled ? Floats(ids.size()) : std::vector<float>(ids.size(), 1);
    std::vector<int32_t> picks;
    std::vector<float> copies;
    for (float scale : scales) {
      const int32_t pick = picks.emplace_back(generator() % 100);
      const float* row = pick < 70 ? &upper[pick * width] : &lower[(pick - 70) * width];
      for (int64_t i = 0; i < width; ++i) copies.push_back(row[i] * scale);
    }
    const auto run = [&](Gradient gradient) {
      Team team(3, ScheduleOnNewThread);
      SortedIds sorted;
      gradient.Sort(ids.data(), ids.size(), 999, team, &sorted);
      std::vector<float> weights(1000 * width);
      ApplyRows(Sgd(1, nullptr), {}, {1000, width, weights.data()}, sorted, gradient,
                Duplicates::kSum, team);
      return weights;
    };
    StackedRows rows({{upper.data(), 70}, {nullptr, 0}, {lower.data(), 30}}, width);
    CHECK(run({std::move(rows), picks.data(), scaled ? scales.data() : nullptr}) ==
          run({copies.data(), 6000, width}));
  }
}

TEST(HugePagesKeepTheContents) {
  const std::vector<float> expected = Floats(3 << 20);
  std::vector<float> buffer = expected;
  UseHugePages(buffer.data(), buffer.size() * sizeof(float));
  CHECK(buffer == expected);
}

}  // namespace
}  // namespace tf_sparse
