#include "cc/cpu/search.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>
#include <vector>

#include "cc/cpu/keys.h"
#include "cc/cpu/score_panel.h"

namespace tf_sparse {
namespace {

// One pass over the rows serves a group of queries. A thread takes a stretch of places at a time.
constexpr int64_t kGroup = 4 * kPanel, kStretch = 32 * kBlockRows;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The places that each group's queries leave out, as sorted pairs of a place and a query in it.
using Exclusions = std::vector<std::pair<int64_t, int>>;

std::vector<Exclusions> ExclusionsByGroup(const SearchedRows& rows, const Queries& queries,
                                          const int64_t* labels) {
  std::vector<Exclusions> groups((queries.count + kGroup - 1) / kGroup);
  const auto add = [&](int64_t query, int64_t id) {
    const int64_t place = rows.PlaceOf(id);
    if (place >= 0) groups[query / kGroup].emplace_back(place, query % kGroup);
  };
  for (int64_t i = 0; i < queries.excluded_count; ++i) {
    add(queries.excluded[2 * i], queries.excluded[2 * i + 1]);
  }
  for (int64_t query = 0; labels && query < queries.count; ++query) add(query, labels[query]);
  for (Exclusions& group : groups) {
    std::sort(group.begin(), group.end());
    group.erase(std::unique(group.begin(), group.end()), group.end());
  }
  return groups;
}

// Reads the used rows among some places, a block at a time.
class BlockReader {
 public:
  explicit BlockReader(const SearchedRows& rows)
      : rows_(rows),
        widened_(
            MakeBuffer<float>(rows.storage == Storage::kFloat32 ? 0 : kBlockRows * rows.width)) {}

  template <int N>
  void Read(int64_t begin, int64_t end) {
    const int64_t width = rows_.width, bytes = width * ElementBytes(rows_.storage);
    block.size = 0;
    for (int64_t place = begin; place < end; ++place) {
      if (!rows_.IsUsed(place)) continue;
      const char* const row = static_cast<const char*>(rows_.data) + place * bytes;
      places[block.size] = place;
      WithElement(rows_.storage, [&](auto element) {
        block.rows[block.size] = AsFloats<N>(reinterpret_cast<const decltype(element)*>(row));
      });
      ++block.size;
    }
  }

  RowBlock block;
  int64_t places[kBlockRows];

 private:
  template <int N>
  const float* AsFloats(const float* row) {
    return row;
  }
  template <int N, class Half>
  const float* AsFloats(const Half* row) {
    float* const to = &widened_[block.size * rows_.width];
    ForEachLanes<N>(0, rows_.width,
                    [=](auto some, int64_t i) { some.Load(row + i).Store(to + i); });
    return to;
  }

  const SearchedRows& rows_;
  const Buffer<float> widened_;
};

// One group of queries on its way over the rows.
struct Pass {
  // Shows every score once to one of the `judges`, each of which has a thread to itself. An
  // excluded score is NaN. A judge gets the reader, the scores, and the panel's first query and
  // size.
  template <class Judge>
  void Run(std::vector<Judge>& judges, Team& team) const {
    std::atomic<int64_t> next = 0;
    team.ForEach(judges.size(), [&](int64_t task) {
      BlockReader reader(rows);
      for (int64_t begin; (begin = next.fetch_add(kStretch)) < rows.places;) {
        RunOn(team.isa(), [&](auto lanes) {
          for (int64_t at = begin; at < std::min(begin + kStretch, rows.places); at += kBlockRows) {
            reader.Read<lanes()>(at, std::min(at + kBlockRows, rows.places));
            if (reader.block.size > 0) ScoreBlock<lanes()>(reader, judges[task]);
          }
        });
      }
    });
  }

  template <int N, class Judge>
  void ScoreBlock(BlockReader& reader, Judge& judge) const {
    reader.block.Finish<N>(metric, rows.width);
    const int64_t *const places = reader.places, *const end = places + reader.block.size;
    const auto first = std::lower_bound(excluded.begin(), excluded.end(), std::pair(places[0], 0));
    alignas(kBufferAlignment) PanelScores scores;
    for (int panel = 0; panel < count; panel += kPanel) {
      const int size = std::min(kPanel, count - panel);
      ScorePanel<N>(reader.block, packed.From(panel), size, rows.width, metric, scores);
      for (auto pair = first; pair != excluded.end() && pair->first <= end[-1]; ++pair) {
        if (pair->second < panel || pair->second >= panel + size) continue;
        const int64_t r = std::lower_bound(places, end, pair->first) - places;
        scores[r][pair->second - panel] = std::numeric_limits<float>::quiet_NaN();
      }
      judge.template See<N>(reader, scores, panel, size);
    }
  }

  int64_t Threads(const Team& team) const {
    return std::clamp<int64_t>(rows.places / kStretch, 1, team.threads());
  }

  const SearchedRows& rows;
  Metric metric;
  int64_t first_query;
  int count;
  PackedQueries packed;
  const Exclusions& excluded;
};

template <class Body>
void ForEachPass(const SearchedRows& rows, const Queries& queries, const int64_t* labels,
                 const Body& body) {
  const std::vector<Exclusions> excluded = ExclusionsByGroup(rows, queries, labels);
  for (int64_t first = 0; first < queries.count; first += kGroup) {
    const int count = std::min(kGroup, queries.count - first);
    body(Pass{rows, queries.metric, first, count,
              PackedQueries(queries.data + first * rows.width, count, rows.width),
              excluded[first / kGroup]});
  }
}

struct Hit {
  bool operator<(const Hit& other) const {
    return score > other.score || (score == other.score && id < other.id);
  }

  float score;
  int64_t id;
};

// Gathers hits for each query, and halves them when there are 2k. The worst that is kept then sets
// a bar, which few later scores reach.
struct Shortlists {
  Shortlists(const Pass& pass, int64_t k)
      : rows(pass.rows),
        k(k),
        hits(pass.count),
        bars(pass.count, std::numeric_limits<float>::lowest()),
        ids_at_bars(pass.count, INT64_MAX) {}

  template <int N>
  void See(const BlockReader& reader, const PanelScores& scores, int panel, int size) {
    float highest[kPanel];
    for (int i = 0; i < size; i += N) {
      Lanes<N> most = Lanes<N>::Filled(-kInfinity);
      for (int r = 0; r < reader.block.size; ++r) most = Max(most.Load(scores[r] + i), most);
      most.Store(highest + i);
    }
    for (int i = 0; i < size; ++i) {
      if (highest[i] < bars[panel + i]) continue;
      for (int r = 0; r < reader.block.size; ++r) {
        if (scores[r][i] >= bars[panel + i]) Add(panel + i, scores[r][i], reader.places[r]);
      }
    }
  }

  __attribute__((noinline)) void Add(int query, float score, int64_t place) {
    std::vector<Hit>& list = hits[query];
    const Hit hit{score, rows.IdAt(place)};
    if (score == bars[query] && hit.id > ids_at_bars[query]) return;
    list.push_back(hit);
    if (static_cast<int64_t>(list.size()) < 2 * k) return;
    std::nth_element(list.begin(), list.begin() + (k - 1), list.end());
    list.resize(k);
    bars[query] = list.back().score, ids_at_bars[query] = list.back().id;
  }

  const SearchedRows& rows;
  int64_t k;
  std::vector<std::vector<Hit>> hits;
  std::vector<float> bars;
  std::vector<int64_t> ids_at_bars;
};

// Counts the scores that are above each query's bar, and those that equal it.
struct Tally {
  template <int N>
  void See(const BlockReader& reader, const PanelScores& scores, int panel, int size) {
    for (int first = 0; first < size; first += kStrip) {
      for (int r = 0; r < reader.block.size; ++r) {
#pragma GCC ivdep
#pragma GCC unroll 1
        for (int i = 0; i < kStrip; ++i) {
          better[panel + first + i] += scores[r][first + i] > bars[panel + first + i];
          equal[panel + first + i] += scores[r][first + i] == bars[panel + first + i];
        }
      }
    }
  }

  float bars[kGroup] = {};
  uint32_t better[kGroup] = {}, equal[kGroup] = {};
};

// Scores each query's own row, with the very arithmetic that the others will get.
template <int N>
void ScoreLabels(const Pass& pass, const float* label_rows, float* bars) {
  const int64_t width = pass.rows.width;
  alignas(kBufferAlignment) PanelScores scores;
  for (int first = 0; first < pass.count; first += kStrip) {
    RowBlock block;
    block.size = std::min(kStrip, pass.count - first);
    for (int r = 0; r < block.size; ++r) block.rows[r] = label_rows + (first + r) * width;
    block.Finish<N>(pass.metric, width);
    ScorePanel<N>(block, pass.packed.From(first), block.size, width, pass.metric, scores);
    for (int r = 0; r < block.size; ++r) bars[first + r] = scores[r][r];
  }
}

}  // namespace

int64_t SearchedRows::PlaceOf(int64_t id) const {
  if (keys) return keys->Find(id, HashOf(id));
  if (id < first_id || (id - first_id) % step != 0) return -1;
  return (id - first_id) / step < places ? (id - first_id) / step : -1;
}

void Nearest(const SearchedRows& rows, const Queries& queries, int64_t k, int64_t* ids,
             float* scores, Team& team) {
  if (k == 0) return;
  ForEachPass(rows, queries, nullptr, [&](const Pass& pass) {
    std::vector<Shortlists> judges(pass.Threads(team), Shortlists(pass, k));
    pass.Run(judges, team);
    team.ForEachIf(pass.count * k > kStretch, pass.count, [&](int64_t query) {
      std::vector<Hit> all;
      for (const Shortlists& judge : judges) {
        all.insert(all.end(), judge.hits[query].begin(), judge.hits[query].end());
      }
      const int64_t found = std::min<int64_t>(k, all.size());
      std::nth_element(all.begin(), all.begin() + found, all.end());
      std::sort(all.begin(), all.begin() + found);
      for (int64_t i = 0, at = (pass.first_query + query) * k; i < k; ++i, ++at) {
        ids[at] = i < found ? all[i].id : kNoId;
        scores[at] = i < found ? all[i].score : -kInfinity;
      }
    });
  });
}

void Compare(const SearchedRows& rows, const Queries& queries, const int64_t* labels,
             const float* label_rows, Standing* standings, Team& team) {
  ForEachPass(rows, queries, labels, [&](const Pass& pass) {
    Tally start;
    RunOn(team.isa(), [&](auto lanes) {
      ScoreLabels<lanes()>(pass, label_rows + pass.first_query * rows.width, start.bars);
    });
    std::vector<Tally> judges(pass.Threads(team), start);
    pass.Run(judges, team);
    Standing* const of_group = standings + pass.first_query;
    for (int query = 0; query < pass.count; ++query) {
      const bool is_here = rows.PlaceOf(labels[pass.first_query + query]) >= 0;
      of_group[query] = {0, 0, rows.size(), is_here && !std::isnan(start.bars[query])};
      for (const Tally& judge : judges) {
        of_group[query].better += judge.better[query];
        of_group[query].equal += judge.equal[query];
      }
    }
    for (const auto& [place, query] : pass.excluded) --of_group[query].others;
  });
}

}  // namespace tf_sparse
