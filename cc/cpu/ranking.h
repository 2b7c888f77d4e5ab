// Finds the place of the least rank in an array whose ranks mostly rise.
//
// A tree holds a lower bound for each block of places. A rank that rises leaves every bound true,
// so touching a key costs nothing here. A search mends the stale bounds that it meets, which are at
// most one for each rank that has risen. The answer is exact, and does not depend on the bounds.
#ifndef TF_SPARSE_CC_CPU_RANKING_H_
#define TF_SPARSE_CC_CPU_RANKING_H_

#include <algorithm>
#include <cstdint>
#include <queue>
#include <vector>

#include "cc/cpu/pages.h"

namespace tf_sparse {

using Rank = unsigned __int128;
inline constexpr Rank kUnranked = ~Rank{0};

class Ranking {
 public:
  static constexpr int64_t kBlock = 16;

  explicit Ranking(int64_t places) {
    int64_t nodes = std::max<int64_t>((places + kBlock - 1) / kBlock, 1);
    do {
      nodes = (nodes + kWays - 1) / kWays;
      levels_.push_back(MakePages<Bound>(nodes * kWays));
    } while (nodes > 1);
  }

  // Must be told of each rank that falls, as that of a new key does from kUnranked.
  void Lower(int64_t place, Rank rank) {
    int64_t at = place / kBlock;
    for (Pages<Bound>& level : levels_) {
      if (level[at].rank() <= rank) return;
      level[at] = Bound::Of(rank);
      at /= kWays;
    }
  }

  // The place with the least rank_of(place), if that is under `below`, or else -1.
  // Places from `end` on are unranked.
  template <class RankOf>
  int64_t Least(Rank below, int64_t end, const RankOf& rank_of) {
    for (;;) {
      int64_t block = 0;
      for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
        block = LeastChild(*level, block);
        if ((*level)[block].rank() >= below) return -1;
      }
      const Rank bound = levels_[0][block].rank();
      Rank least = kUnranked;
      const int64_t first = block * kBlock;
      for (int64_t place = first; place < std::min(first + kBlock, end); ++place) {
        const Rank rank = rank_of(place);
        if (rank == bound) return place;
        least = std::min(least, rank);
      }
      Raise(block, least);
    }
  }

 private:
  static constexpr int64_t kWays = 8;

  // A lower bound of ranks. It is stored inverted, so that untouched pages say "unranked".
  struct Bound {
    static Bound Of(Rank rank) { return {~rank}; }
    Rank rank() const { return ~inverse; }
    Rank inverse;
  };

  static int64_t LeastChild(const Pages<Bound>& level, int64_t node) {
    const auto is_less = [](Bound a, Bound b) { return a.inverse > b.inverse; };
    return std::min_element(&level[node * kWays], &level[node * kWays] + kWays, is_less) -
           &level[0];
  }

  void Raise(int64_t at, Rank rank) {
    Bound bound = Bound::Of(rank);
    for (Pages<Bound>& level : levels_) {
      level[at] = bound;
      bound = level[LeastChild(level, at /= kWays)];
    }
  }

  std::vector<Pages<Bound>> levels_;  // from the blocks up to one root
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_RANKING_H_
