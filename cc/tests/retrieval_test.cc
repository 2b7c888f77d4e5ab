#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <string>
#include <thread>

#include "cc/cpu/drawn_runs.h"
#include "cc/cpu/search.h"
#include "cc/tests/check.h"
#include "cc/tests/inputs.h"

namespace tf_sparse {
namespace {

constexpr float kWorst = -std::numeric_limits<float>::infinity();

// Small whole numbers, whose products are exact in any order and often tie.
std::vector<float> WholeNumbers(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<int>(generator() % 7) - 3;
  return values;
}

// Keys in no order, with a gap at every third place.
void Fill(KeySet& keys, int64_t places) {
  for (int64_t i = 0; i < places; ++i) {
    keys.Insert({static_cast<int64_t>(Scramble(i + 1)), Stamp::Of(0, 1 + i % 5)});
  }
  for (int64_t place = 1; place < places; place += 3) keys.Erase(place);
}

using Ranked = std::vector<std::pair<float, int64_t>>;  // negated scores, and ids

Ranked Sorted(const SearchedRows& rows, const float* values, const float* query, Metric metric,
              const std::set<int64_t>& excluded) {
  Ranked ranked;
  for (int64_t place = 0; place < rows.places; ++place) {
    if (!rows.IsUsed(place) || excluded.count(rows.IdAt(place))) continue;
    float score = 0, squares = 0;
    for (int64_t column = 0; column < rows.width; ++column) {
      const float value = values[place * rows.width + column], gap = value - query[column];
      score += metric == Metric::kSquaredL2 ? -gap * gap : value * query[column];
      squares += value * value;
    }
    if (metric == Metric::kCosine && squares > 0) score *= 1 / std::sqrt(squares);
    ranked.emplace_back(-score, rows.IdAt(place));
  }
  std::sort(ranked.begin(), ranked.end());
  return ranked;
}

// Each query leaves out two ids, one of them twice, and has the row at place 0 as its label.
void CheckSearch(const SearchedRows& rows, const float* values, int64_t count, int64_t k,
                 Metric metric, Team& team) {
  const std::vector<float> vectors = WholeNumbers(count * rows.width);
  std::vector<int64_t> excluded;
  std::vector<float> label_rows;
  for (int64_t query = 0; query < count; ++query) {
    const int64_t id = rows.IdAt(generator() % rows.places / 3 * 3);
    excluded.insert(excluded.end(), {query, id, query, -9, query, id});
    label_rows.insert(label_rows.end(), values, values + rows.width);
  }
  const Queries queries{vectors.data(), count, metric, excluded.data(), 3 * count};
  std::vector<int64_t> ids(count * k), labels(count, rows.IdAt(0));
  std::vector<float> scores(count * k);
  std::vector<Standing> standings(count);
  Nearest(rows, queries, k, ids.data(), scores.data(), team);
  Compare(rows, queries, labels.data(), label_rows.data(), standings.data(), team);

  for (int64_t query = 0; query < count; ++query) {
    const float* const vector = &vectors[query * rows.width];
    const int64_t left_out = excluded[6 * query + 1];
    Ranked ranked = Sorted(rows, values, vector, metric, {left_out});
    ranked.resize(k, {-kWorst, kNoId});
    for (int64_t i = 0; i < k; ++i) {
      CHECK(ids[query * k + i] == ranked[i].second && scores[query * k + i] == -ranked[i].first);
    }
    const SearchedRows label{values, Storage::kFloat32, rows.width, 1};
    const float bar = Sorted(label, values, vector, metric, {})[0].first;
    Standing expected{0, 0, 0, 1};
    for (const auto& [negated, id] : Sorted(rows, values, vector, metric, {left_out, labels[0]})) {
      expected.better += negated < bar, expected.equal += negated == bar, ++expected.others;
    }
    const Standing& found = standings[query];
    CHECK(found.better == expected.better && found.equal == expected.equal);
    CHECK(found.others == expected.others && found.is_here == 1);
  }
}

TEST(ASearchEqualsASortOnEveryInstructionSet) {
  struct Case {
    int64_t places, width, queries, k;
  };
  for (const auto& [places, width, queries, k] :
       {Case{1, 1, 1, 3}, {47, 385, 17, 50}, {200, 9, 321, 7}, {5000, 3, 50, 40}}) {
    const std::vector<float> values = WholeNumbers(places * width);
    std::vector<uint16_t> halves;
    for (float value : values) halves.push_back(BitCast<uint32_t>(value) >> 16);
    KeySet keys(places, false, 0);
    Fill(keys, places);
    const SearchedRows forms[] = {{values.data(), Storage::kFloat32, width, places, nullptr, 2, 5},
                                  {halves.data(), Storage::kBfloat16, width, places, &keys}};
    for (Isa isa : Isas()) {
      Team team(3, ScheduleOnNewThread, isa);
      for (Metric metric : {Metric::kDot, Metric::kCosine, Metric::kSquaredL2}) {
        for (const SearchedRows& rows : forms) {
          CheckSearch(rows, values.data(), queries, k, metric, team);
        }
      }
    }
  }
}

// The middle of each key's share of [0, 1), in the order of places, must draw that key.
void CheckDraws(const KeySet& set, double power) {
  std::vector<double> middles, expected_weights;
  std::vector<int64_t> expected_keys;
  double total = 0;
  for (int64_t place = 0; place < set.end(); ++place) {
    if (set[place].is_free()) continue;
    const double weight = std::pow(set[place].stamp.count(), power);
    middles.push_back(total + weight / 2), total += weight;
    expected_keys.push_back(set[place].key), expected_weights.push_back(weight);
  }
  for (double& middle : middles) middle /= total;
  std::vector<int64_t> keys(middles.size());
  std::vector<double> weights(middles.size());
  CHECK(
      Near(set.sampler().Draw(set, power, middles.data(), keys.size(), keys.data(), weights.data()),
           total));
  CHECK(keys == expected_keys);
  CHECK(std::equal(weights.begin(), weights.end(), expected_weights.begin(), Near));
}

TEST(DrawsFollowKeysThatComeAndGoAndTheirCounts) {
  constexpr int64_t kRoom = 5000;
  KeySet set(kRoom, false, 0);
  Fill(set, 300);
  for (int64_t round = 0, key = 0; round < 12; ++round) {
    std::thread beside(CheckDraws, std::cref(set), 0.75);
    CheckDraws(set, 0), CheckDraws(set, 1 + round % 7 / 4.0);
    beside.join();
    for (int i = 0; i < 100; ++i) {
      const int64_t place = generator() % set.end();
      if (!set[place].is_free()) i % 3 ? set.Touch(place, generator() % 2000) : set.Erase(place);
    }
    set.EndUpdate();
    for (int i = 0; i < 400; ++i) set.Insert({++key, Stamp::Of(round + 1, 1)});
  }
}

TEST(AnOfferedStringWaitsForItsKeyAndThenLapses) {
  KeyStrings strings(10);
  const std::string text(1000, 'x');
  strings.Offer(7, text), strings.Offer(8, "late");
  for (int i = 0; i < KeyStrings::kUpdatesKept; ++i) strings.EndUpdate();
  strings.Claim(3, 7);
  for (int i = 0; i < KeyStrings::kUpdatesKept; ++i) strings.EndUpdate();
  strings.Claim(4, 8);
  CHECK(strings.At(3) == text && strings.At(4).empty());
  strings.Offer(9, "waits"), strings.Offer(9, "waits"), strings.Decline(9);
  CHECK(strings.OnOffer(9) == "waits");  // for the second lookup's gradient
  strings.Decline(9);
  CHECK(strings.OnOffer(9).empty());
  strings.Release(3, 7), strings.Claim(5, 7);
  CHECK(strings.At(3).empty() && strings.At(5) == text);
  strings.Release(5, 7), strings.Forget(7), strings.Claim(6, 7);
  CHECK(strings.At(5).empty() && strings.At(6).empty());
}

TEST(ANoteMarksItsRunOnceInItsOwnStack) {
  const std::vector<int64_t> drawn{5, 6}, ids{5, 5, 6, 6, 5, 6};
  DrawnRuns runs;
  const auto taken = [&](int64_t stack) {
    std::vector<int64_t> occurrences(ids.size());
    runs.Take(stack, {ids.data(), 6}, occurrences.data());
    return occurrences;
  };
  const std::vector<int64_t> ones(6, 1), first{1, 0, 0, 1, 1, 1}, both{1, 0, 0, 1, 0, 0};
  runs.Note(1, {drawn.data(), 2});
  CHECK(taken(2) == ones && taken(1) == first && taken(1) == ones);
  runs.Note(1, {drawn.data(), 2}), runs.Note(1, {drawn.data(), 2});
  CHECK(taken(1) == both);
}

}  // namespace
}  // namespace tf_sparse
