// Finds the place of the least rank in an array whose ranks mostly rise.
//
// A tree holds a lower bound for each block of places. A rank that rises leaves every bound true,
// so touching a key costs nothing here. A search mends the stale bounds that it meets, which are at
// most one for each rank that has risen. The answer is exact, and does not depend on the bounds.
#ifndef TF_SPARSE_CC_CPU_RANKING_H_
#define TF_SPARSE_CC_CPU_RANKING_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <vector>

namespace tf_sparse {

using Rank = unsigned __int128;
inline constexpr Rank kUnranked = ~Rank{0};

class Ranking {
 public:
  explicit Ranking(int64_t places) {
    int64_t covered = kBlock;
    do {
      levels_.emplace_back();
      covered *= kWays;
    } while (covered < places);
  }

  // Must be told of each rank that falls, as that of a new key does from kUnranked.
  void Lower(int64_t place, Rank rank) {
    size_t at = place / kBlock;
    for (std::deque<Node>& level : levels_) {
      while (level.size() <= at / kWays) level.emplace_back().fill(kUnranked);
      Rank& bound = level[at / kWays][at % kWays];
      if (bound <= rank) return;
      bound = rank;
      at /= kWays;
    }
  }

  // The place with the least rank_of(place), if that is under `below`, or else -1.
  // Places from `end` on are unranked.
  template <class RankOf>
  int64_t Least(Rank below, int64_t end, const RankOf& rank_of) {
    while (!levels_.back().empty()) {
      size_t block = 0;
      Rank bound = 0;
      for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
        const Node& node = (*level)[block];
        const auto least = std::min_element(node.begin(), node.end());
        if ((bound = *least) >= below) return -1;
        block = block * kWays + (least - node.begin());
      }
      Rank least = kUnranked;
      const int64_t first = block * kBlock;
      for (int64_t place = first; place < std::min(first + kBlock, end); ++place) {
        const Rank rank = rank_of(place);
        if (rank == bound) return place;
        least = std::min(least, rank);
      }
      Raise(block, least);
    }
    return -1;
  }

 private:
  static constexpr int64_t kBlock = 16, kWays = 8;
  using Node = std::array<Rank, kWays>;

  void Raise(size_t at, Rank bound) {
    for (std::deque<Node>& level : levels_) {
      Node& node = level[at / kWays];
      node[at % kWays] = bound;
      bound = *std::min_element(node.begin(), node.end());
      at /= kWays;
    }
  }

  // From the blocks up to one root. A deque grows without a copy.
  std::vector<std::deque<Node>> levels_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_RANKING_H_
