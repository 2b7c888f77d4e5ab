// The GPU core's de-duplication, pooling, scoring and writing of rows, against plain loops.

#include <cstring>
#include <map>

#include "cc/tests/gpu/fixtures.h"

namespace tf_sparse::gpu {
namespace {

template <class Index>
void CheckDeduplicate(int64_t count, int64_t max_id, int64_t width) {
  std::vector<int64_t> given = SkewedIds(count, max_id);
  std::fill_n(given.begin(), count / 4, max_id);  // a long run, which needs every bit of a key
  const Array<Index> ids(std::vector<Index>(given.begin(), given.end()));
  const Array<float> values(ExactFloats(count * width));
  std::map<int64_t, std::pair<int64_t, std::vector<float>>> expected;
  for (int64_t i = 0; i < count; ++i) {
    auto& [occurrences, sum] = expected[given[i]];
    ++occurrences;
    sum.resize(width);
    for (int64_t column = 0; column < width; ++column) sum[column] += values[i * width + column];
  }

  TestQueue queue;
  const Gradient gradient{{{{values.data(), count}}, width}};
  SortedIds sorted = Sort(queue, ids.data(), count, max_id, gradient);
  CountDistinct(queue, &sorted);
  queue.Finish();
  CHECK(sorted.ids.wide == (max_id >= int64_t{1} << 32));
  const int64_t size = sorted.report->distinct;
  CHECK(size == static_cast<int64_t>(expected.size()));
  const Array<Index> distinct(size);
  const Array<int64_t> counts(size), again(size);
  const Array<float> sums(size * width);
  const Array<int32_t> places(count);
  WriteMerged(queue, sorted, gradient, distinct.data(), counts.data(), sums.data());
  WritePlaces(queue, sorted, again.data(), places.data());
  queue.Finish();
  int64_t at = 0;
  for (const auto& [id, count_and_sum] : expected) {
    CHECK(distinct[at] == id && again[at] == id && counts[at] == count_and_sum.first);
    CHECK(std::equal(count_and_sum.second.begin(), count_and_sum.second.end(),
                     sums.data() + at++ * width));
  }
  for (int64_t i = 0; i < count; ++i) CHECK(again[places[i]] == given[i]);
}

TEST(Deduplicates) {
  for (int64_t width : {0, 1, 5, 64, 260}) {
    CheckDeduplicate<int32_t>(1, 0, width);
    CheckDeduplicate<int32_t>(1500, 256, width);
    CheckDeduplicate<int64_t>(300, INT64_MAX, width);
  }
  CheckDeduplicate<int32_t>(300, INT32_MAX, 4);
  CheckDeduplicate<int64_t>(300, UINT32_MAX, 4);
  CheckDeduplicate<int64_t>(300, int64_t{UINT32_MAX} + 1, 4);
}

TEST(IdsOfInt32GetNarrowKeysWithoutALimit) {
  const Array<int32_t> ids(std::vector<int32_t>{INT32_MAX, 0, 1 << 30});
  TestQueue queue;
  const SortedIds sorted = Sort(queue, ids.data(), 3, INT64_MAX, {});
  queue.Finish();
  CHECK(!sorted.ids.wide && sorted.report->bad_position == Report::kNone);
  CHECK(sorted.ids[0] == 0 && sorted.ids[1] == 1 << 30 && sorted.ids[2] == INT32_MAX);
}

// A table of whole numbers, which every format keeps exactly.
struct WholeNumbers {
  WholeNumbers(int64_t size, Storage storage) : exact(size) {
    for (float& value : exact) {
      value = static_cast<int>(generator() % 200) - 100;
      halves.push_back(storage == Storage::kFloat16 ? Float16::Narrow(value, 0)
                                                    : Bfloat16::Narrow(value, 0));
    }
  }

  std::vector<float> exact;
  std::vector<uint16_t> halves;
};

// Bag b has lengths[b] ids.
void CheckPool(const std::vector<int>& lengths, Storage storage, int64_t width, int offset,
               bool scaled) {
  constexpr int64_t kRows = 30;
  std::vector<int32_t> numbers;
  for (size_t bag = 0; bag < lengths.size(); ++bag)
    numbers.insert(numbers.end(), lengths[bag], bag);
  const int64_t count = numbers.size(), total = lengths.size();
  const auto [exact, halves] = WholeNumbers(kRows * width, storage);
  const Array<float> floats(exact, offset), scales(ExactFloats(count));
  const Array<uint16_t> narrow(halves, offset);
  const Array<int64_t> rows(SkewedIds(count, kRows - 1));
  const Array<int32_t> bags(numbers);
  std::vector<float> expected(total * width);
  for (int64_t i = 0; i < count * width; ++i) {
    const int64_t at = i / width, column = i % width;
    expected[bags[at] * width + column] +=
        exact[rows[at] * width + column] * (scaled ? scales[at] : 1);
  }

  const void* const data =
      storage == Storage::kFloat32 ? static_cast<void*>(floats.data()) : narrow.data();
  const Array<float> upper(5 * width), lower((total - 5) * width);
  TestQueue queue;
  const Report* report = Pool(queue, {{{data, kRows}}, width, storage}, rows.data(), bags.data(),
                              scaled ? scales.data() : nullptr, count,
                              {{{upper.data(), 5}, {lower.data(), total - 5}}, width});
  queue.Finish();
  CHECK(report->bad_index == Report::kNone);
  CHECK(std::equal(expected.begin(), expected.begin() + upper.size(), upper.data()));
  CHECK(std::equal(expected.begin() + upper.size(), expected.end(), lower.data()));
}

// `first`, and then random lengths up to `longest`, for `size` bags in all.
std::vector<int> Lengths(std::vector<int> first, size_t size, int longest) {
  while (first.size() < size) first.push_back(generator() % (longest + 1));
  return first;
}

void CheckScore(Storage storage, int64_t width, int offset) {
  constexpr int64_t kRows = 30, kCount = 200, kQueries = 9;
  const auto [exact, halves] = WholeNumbers(kRows * width, storage);
  const Array<float> floats(exact, offset), scores(kCount);
  const Array<float> queries(WholeNumbers(kQueries * width, storage).exact);
  const Array<uint16_t> narrow(halves, offset);
  const Array<int64_t> rows(SkewedIds(kCount, kRows - 1));
  const Array<int32_t> picks(kCount);
  std::vector<float> expected(kCount);
  for (int64_t i = 0; i < kCount; ++i) {
    picks[i] = generator() % kQueries;
    for (int64_t k = 0; k < width; ++k) {
      expected[i] += exact[rows[i] * width + k] * queries[picks[i] * width + k];
    }
  }
  const void* const data =
      storage == Storage::kFloat32 ? static_cast<void*>(floats.data()) : narrow.data();
  TestQueue queue;
  const Report* report = Score(queue, {{{data, kRows}}, width, storage}, rows.data(),
                               {queries.data(), kQueries}, picks.data(), kCount, scores.data());
  queue.Finish();
  CHECK(report->bad_index == Report::kNone && scores.values() == expected);
}

TEST(PoolsAndScoresInEveryFormat) {
  for (Storage storage : {Storage::kFloat32, Storage::kFloat16, Storage::kBfloat16}) {
    for (int64_t width : {1, 7, 16, 132, 385}) {
      std::vector<int> lengths = Lengths({0, 0, 2 * kBagBlock + 58}, 150, 4);
      lengths.push_back(0);
      for (int variant = 0; variant < 4; ++variant)
        CheckPool(lengths, storage, width, variant / 2, variant % 2);
      for (int offset : {0, 1}) CheckScore(storage, width, offset);
    }
  }
}

TEST(PoolsNoMoreIdsThanBags) {
  const std::vector<int> cases[] = {
      std::vector<int>(300, 1),                         // unpooled
      Lengths({0, 0}, 300, 1),                          // with padding
      {2, 0, 1, 1, 0, 0, 3},                            // as many ids as bags, by chance
      Lengths({kBagBlock + 3, 0, kBagBlock}, 1200, 1),  // long bags among short ones
  };
  for (const std::vector<int>& lengths : cases) {
    for (Storage storage : {Storage::kFloat32, Storage::kFloat16, Storage::kBfloat16}) {
      for (int64_t width : {1, 7, 132}) CheckPool(lengths, storage, width, 0, false);
      CheckPool(lengths, storage, 8, 1, false);
      CheckPool(lengths, storage, 8, 0, true);
    }
  }
}

// With scales, bags are always summed.
TEST(ACopiedRowHasTheBitsOfASumOfOne) {
  const Array<float> table(std::vector<float>{-0.0f, 1e-42f, -INFINITY, NAN});
  const Array<float> ones(std::vector<float>{1}), copied(4), summed(4);
  const Array<int32_t> zero(std::vector<int32_t>{0});
  TestQueue queue;
  Pool(queue, {{{table.data(), 1}}, 4}, zero.data(), zero.data(), nullptr, 1,
       {{{copied.data(), 1}}, 4});
  Pool(queue, {{{table.data(), 1}}, 4}, zero.data(), zero.data(), ones.data(), 1,
       {{{summed.data(), 1}}, 4});
  queue.Finish();
  CHECK(std::memcmp(copied.data(), summed.data(), 4 * sizeof(float)) == 0);
  CHECK(!std::signbit(copied[0]) && copied[1] == 1e-42f && std::isnan(copied[3]));
}

TEST(PoolWithoutBagsPicksRowsAndWithoutIdsGivesZeros) {
  const Array<float> upper(std::vector<float>{1, 2}), lower(std::vector<float>{3}), sums(4);
  const Array<int32_t> picks(std::vector<int32_t>{2, 0, 2, 1});
  const Matrices table{{{upper.data(), 2}, {lower.data(), 1}}, 1};
  for (int64_t count : {4, 0}) {
    TestQueue queue;
    Pool(queue, table, picks.data(), nullptr, nullptr, count, {{{sums.data(), 4}}, 1});
    queue.Finish();
    CHECK(sums.values() == (count ? std::vector<float>{3, 1, 3, 2} : std::vector<float>(4)));
  }
}

TEST(PoolReportsWhatIsOutOfRangeOrOrderAndWritesNothing) {
  const Array<float> table(Floats(4)), sums(std::vector<float>(3, 7)), scales(Floats(3));
  for (const auto& [row, bag] : {std::pair{-1, 1}, {4, 1}, {0, 0}, {0, 3}, {0, -1}, {0, -99}}) {
    const Array<int32_t> rows(std::vector<int32_t>{3, row, 0}),
        bags(std::vector<int32_t>{1, bag, bag + 1});
    for (bool scaled : {false, true}) {
      TestQueue queue;
      const Report* report = Pool(queue, {{{table.data(), 4}}, 1}, rows.data(), bags.data(),
                                  scaled ? scales.data() : nullptr, 3, {{{sums.data(), 3}}, 1});
      queue.Finish();
      CHECK(report->bad_index == 1 && sums.values() == std::vector<float>(3, 7));
    }
  }
}

TEST(ScoreReportsWhatIsOutOfRangeAndWritesNothing) {
  const Array<float> table(Floats(4)), scores(std::vector<float>{7, 7});
  for (const auto& [row, pick] : {std::pair{-1, 0}, {4, 0}, {0, -1}, {0, 2}}) {
    const Array<int32_t> rows(std::vector<int32_t>{3, row}), picks(std::vector<int32_t>{1, pick});
    TestQueue queue;
    const Report* report = Score(queue, {{{table.data(), 4}}, 1}, rows.data(), {table.data(), 2},
                                 picks.data(), 2, scores.data());
    queue.Finish();
    CHECK(report->bad_index == 1 && scores.values() == std::vector<float>(2, 7));
  }
}

TEST(PoolFindsRowsAmongManyMatrices) {
  constexpr int kParts = 70;
  const Array<float> values(ExactFloats(kParts)), sums(kParts);
  const Array<int32_t> picks(kParts);
  Matrices table{{}, 1};
  for (int i = 0; i < kParts; ++i) {
    picks[i] = kParts - 1 - i;
    table.parts.push_back({values.data() + picks[i], 1});
  }
  TestQueue queue;
  Pool(queue, table, picks.data(), nullptr, nullptr, kParts, {{{sums.data(), kParts}}, 1});
  queue.Finish();
  CHECK(sums.values() == values.values());
}

template <class Word>
void CheckWrite(int64_t width, int offset, bool repeats) {
  constexpr int64_t kRows = 9;
  const Array<int64_t> ids(std::vector<int64_t>{8, -1, 0, kRows, 3, INT64_MAX});
  std::vector<Word> expected(kRows * width, 7), given(repeats ? 1 : ids.size() * width);
  for (Word& word : given) word = generator();
  const Array<Word> array(expected, offset), values(given);
  for (int64_t i : {0, 2, 4}) {
    for (int64_t k = 0; k < width; ++k)
      expected[ids[i] * width + k] = given[repeats ? 0 : i * width + k];
  }
  TestQueue queue;
  WriteRows(queue,
            {array.data(), kRows, width, sizeof(Word), ids.data(), 6, values.data(), repeats});
  queue.Finish();
  CHECK(array.values() == expected);
}

TEST(WritesRowsOfEveryElementSize) {
  for (int64_t width : {1, 6, 8, 385, 392}) {
    for (int variant = 0; variant < 4; ++variant) {
      CheckWrite<uint16_t>(width, variant / 2, variant % 2);
      CheckWrite<uint32_t>(width, variant / 2, variant % 2);
      CheckWrite<uint64_t>(width, variant / 2, variant % 2);
    }
  }
}

}  // namespace
}  // namespace tf_sparse::gpu
