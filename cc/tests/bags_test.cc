// Packing, pooling and scoring, against plain loops.

#include <algorithm>

#include "cc/cpu/pack_bags.h"
#include "cc/cpu/pool.h"
#include "cc/cpu/score.h"
#include "cc/tests/check.h"
#include "cc/tests/inputs.h"

namespace tf_sparse {
namespace {

struct Packed {
  explicit Packed(const std::vector<Feature>& features) {
    Team team(3, ScheduleOnNewThread);
    const BagPacker packer(features, team);
    rows.resize(packer.kept());
    bags.resize(packer.kept());
    scales.resize(packer.scaled() ? packer.kept() : 0);
    bad = packer.Write(rows.data(), bags.data(), scales.data(), team);
  }

  std::vector<int64_t> rows;
  std::vector<int32_t> bags;
  std::vector<float> scales;
  std::optional<BadId> bad;
};

TEST(PacksEveryKindOfFeature) {
  constexpr int64_t kIds = 42000;
  const std::vector<int64_t> ids = SkewedIds(kIds, 999);
  const std::vector<int32_t> narrow(ids.begin(), ids.end());
  const std::vector<float> weights = Floats(kIds);
  std::vector<int64_t> splits{0, 0, 20000};  // an empty bag, and one that is longer than a task
  while (splits.back() < kIds)
    splits.push_back(std::min<int64_t>(splits.back() + generator() % 9, kIds));
  const int64_t ragged = splits.size() - 1;
  std::vector<Feature> features{
      {ids.data(), nullptr, kIds, nullptr, 1, 1000, 0},
      {narrow.data(), weights.data(), kIds / 7, nullptr, 7, 1000, 1000, Combiner::kMean, true},
      {ids.data(), nullptr, 5, nullptr, 0, 1000, 1000, Combiner::kMean},
      {ids.data(), weights.data(), ragged, splits.data(), 1, 50, 2000, Combiner::kSqrtn, false,
       true},
      {narrow.data(), nullptr, ragged, splits.data(), 1, 1000, 2050, Combiner::kSqrtn},
  };
  const Packed packed(features);
  CHECK(!packed.bad);
  size_t at = 0;
  int32_t number = 0;
  for (const Feature& feature : features) {
    for (int64_t bag = 0; bag < feature.bags; ++bag, ++number) {
      std::vector<std::pair<int64_t, double>> kept;
      double sum = 0, squares = 0;
      for (int64_t i = feature.BagStart(bag); i < feature.BagStart(bag + 1); ++i) {
        if ((feature.drops_zero && ids[i] == 0) || ids[i] >= feature.rows) continue;
        const double weight = kept.emplace_back(ids[i], feature.weights ? weights[i] : 1).second;
        sum += weight;
        squares += weight * weight;
      }
      const double divisors[] = {1, sum, std::sqrt(squares)};
      for (const auto& [id, weight] : kept) {
        CHECK(packed.rows.at(at) == feature.first_row + id && packed.bags[at] == number);
        CHECK(Near(packed.scales[at++], weight / divisors[static_cast<int>(feature.combiner)]));
      }
    }
  }
  CHECK(at == packed.rows.size());

  features[4].combiner = Combiner::kSum;
  const Packed plain({features[0], features[4]});
  const auto tail = packed.bags.end() - kIds;
  CHECK(plain.scales.empty() &&
        std::equal(plain.bags.begin(), plain.bags.begin() + kIds, packed.bags.begin()));
  for (int64_t i = 0; i < kIds; ++i)
    CHECK(plain.bags[kIds + i] - plain.bags[kIds] == tail[i] - *tail);

  features[3].drops_outside = false;
  const BadId bad = Packed(features).bad.value();
  const auto first = std::find_if(ids.begin(), ids.end(), [](int64_t id) { return id >= 50; });
  CHECK(bad.feature == 3 && bad.position == first - ids.begin() && bad.id == *first);
}

TEST(JoinedFeaturesAlternateByExample) {
  constexpr int64_t kExamples = 9000;
  const std::vector<int64_t> matrix = SkewedIds(2 * kExamples, 99);
  std::vector<Feature> features{
      {matrix.data() + 1, nullptr, kExamples, nullptr, 1, 100, 0},
      {matrix.data(), nullptr, kExamples, nullptr, 2, 100, 100, Combiner::kSum, true},
      {matrix.data(), nullptr, kExamples, nullptr, 1, 100, 200},
  };
  features[0].stride = features[2].stride = 2;
  features[1].joins = features[2].joins = true;
  std::vector<int64_t> rows;
  std::vector<int32_t> bags;
  for (int32_t example = 0; example < kExamples; ++example) {
    const int64_t left = matrix[2 * example], right = matrix[2 * example + 1];
    for (int64_t row : {right, 100 + left, 100 + right, 200 + left}) {
      if (row == 100) continue;
      rows.push_back(row);
      bags.push_back(3 * example + row / 100);
    }
  }
  const Packed packed(features);
  CHECK(!packed.bad && packed.rows == rows && packed.bags == bags);
}

TEST(ScoresHaveTheSameBitsOnEveryInstructionSet) {
  for (int64_t width : kWidths) {
    const int64_t count = width < 100 ? 12000 : 1200;
    const std::vector<int64_t> rows = SkewedIds(count, 299);
    const std::vector<float> table = Floats(300 * width), queries = Floats(50 * width);
    std::vector<int32_t> picks(count);
    std::vector<double> expected(count);
    for (int64_t i = 0; i < count; ++i) {
      picks[i] = generator() % 50;
      for (int64_t k = 0; k < width; ++k) {
        expected[i] += double{table[rows[i] * width + k]} * queries[picks[i] * width + k];
      }
    }
    std::vector<float> first;
    int threads = 0;
    for (Isa isa : Isas()) {
      std::vector<float> scores(count, NAN);
      Team team(++threads, ScheduleOnNewThread, isa);
      const StackedRows shards({{table.data(), 7}, {table.data() + 7 * width, 293}}, width);
      CHECK(Score(shards, rows.data(), {queries.data(), 50}, picks.data(), count, scores.data(),
                  team));
      CHECK(std::equal(scores.begin(), scores.end(), expected.begin(), Near));
      if (first.empty()) first = scores;
      CHECK(scores == first);
    }
  }
}

TEST(ScoreRefusesWhatIsOutOfRangeBeforeItWrites) {
  constexpr int64_t kCount = 20000;
  const std::vector<float> table = Floats(4);
  for (const auto& [row, pick] : {std::pair{-1, 0}, {4, 0}, {0, -1}, {0, 2}}) {
    std::vector<int32_t> rows(kCount), picks(kCount);
    std::vector<float> scores(kCount, 7);
    rows.back() = row;
    picks.back() = pick;
    Team team(3, ScheduleOnNewThread);
    CHECK(!Score({{{table.data(), 4}}, 1}, rows.data(), {table.data(), 2}, picks.data(), kCount,
                 scores.data(), team));
    CHECK(scores == std::vector<float>(kCount, 7));
  }
}

TEST(PoolsBagsOfEveryLength) {
  for (int64_t width : kWidths) {
    const int64_t count = width < 100 ? 12000 : 1200;
    const std::vector<int64_t> rows = SkewedIds(count, 299);
    const std::vector<float> table = Floats(300 * width), scales = Floats(count);
    std::vector<int32_t> bags(count, 2);
    for (int64_t i = 50; i < count; ++i)
      bags[i] = bags[i - 1] + (generator() % 4 ? 0 : generator() % 3);
    const int64_t total = bags.back() + 3;
    for (const float* given_scales : {scales.data(), static_cast<const float*>(nullptr)}) {
      std::vector<double> expected(total * width);
      for (int64_t i = 0; i < count * width; ++i) {
        const int64_t at = i / width, column = i % width;
        expected[bags[at] * width + column] +=
            table[rows[at] * width + column] * (given_scales ? scales[at] : 1);
      }
      for (Isa isa : Isas()) {
        std::vector<float> upper(5 * width, NAN), lower((total - 5) * width, NAN);
        Team team(3, ScheduleOnNewThread, isa);
        CHECK(Pool({{{table.data(), 300}}, width}, rows.data(), bags.data(), given_scales, count,
                   {{{upper.data(), 5}, {lower.data(), total - 5}}, width}, team));
        upper.insert(upper.end(), lower.begin(), lower.end());
        CHECK(std::equal(upper.begin(), upper.end(), expected.begin(), Near));
      }
    }
  }
}

TEST(ALongBagIsAsExactAsAShortOne) {
  constexpr int64_t kCount = 300001, kWidth = 21;
  const std::vector<float> table(kWidth, 0.7f);
  const std::vector<int32_t> zeros(kCount);
  for (Isa isa : Isas()) {
    std::vector<float> sum(kWidth);
    Team team(3, ScheduleOnNewThread, isa);
    CHECK(Pool({{{table.data(), 1}}, kWidth}, zeros.data(), zeros.data(), nullptr, kCount,
               {{{sum.data(), 1}}, kWidth}, team));
    for (float value : sum) CHECK(std::abs(value / (0.7 * kCount) - 1) < 5e-6);
  }
}

TEST(PoolRefusesWhatIsOutOfRangeOrOrder) {
  constexpr int64_t kCount = 20000;
  const std::vector<float> table = Floats(4);
  std::vector<float> sums(kCount / 2);
  const auto accepts = [&](int64_t place, int32_t row, int32_t bag) {
    std::vector<int32_t> rows(kCount, 3), bags(kCount);
    for (int64_t i = 0; i < kCount; ++i) bags[i] = i / 2;
    rows[place] = row;
    bags[place] = bag;
    Team team(3, ScheduleOnNewThread);
    return Pool({{{table.data(), 4}}, 1}, rows.data(), bags.data(), nullptr, kCount,
                {{{sums.data(), kCount / 2}}, 1}, team);
  };
  for (int32_t place : {0, 8191, 8192, 9001, 19999}) {
    CHECK(accepts(place, 0, place / 2));
    for (int32_t row : {-1, 4}) CHECK(!accepts(place, row, place / 2));
    for (int32_t bag : {-1, place / 2 - 3, place / 2 + 3, 10000}) CHECK(!accepts(place, 0, bag));
  }
}

}  // namespace
}  // namespace tf_sparse
