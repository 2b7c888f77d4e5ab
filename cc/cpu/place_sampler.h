// Draws the places of a KeySet in proportion to their keys' counts to some power.
//
// For each power in use, a tree holds the total weight of each block of places. An update only
// marks the blocks that it changes, and the next draw sums those again. So no error builds up, and
// the answer follows from the records alone. A set that nobody draws from pays nothing.
#ifndef TF_SPARSE_CC_CPU_PLACE_SAMPLER_H_
#define TF_SPARSE_CC_CPU_PLACE_SAMPLER_H_

#include <cstdint>
#include <mutex>
#include <vector>

#include "cc/cpu/pages.h"

namespace tf_sparse {

class KeySet;

class PlaceSampler {
 public:
  explicit PlaceSampler(int64_t room) : room_(room) {}

  // One of these must be told of each key that comes or goes, and of each count that changes.
  void NoteKey(int64_t place) {
    if (!trees_.empty()) MarkStale(place / kWays);
  }
  void NoteCount(int64_t place) {
    if (reads_counts_) MarkStale(place / kWays);
  }

  // Turns numbers from [0, 1) into keys, each with its weight, and returns the total weight. If
  // that is 0 it writes zeros. Several threads may call this at once, while none changes the set.
  double Draw(const KeySet& set, double power, const double* uniforms, int64_t count, int64_t* keys,
              double* weights);

 private:
  static constexpr int64_t kWays = 16;

  struct Tree {
    Tree(int64_t room, double power);
    void WeighBlock(const KeySet& set, int64_t block, double* weights) const;
    void Refresh(const KeySet& set, std::vector<int64_t> ascending_blocks);

    double power;
    std::vector<double> of_small_counts;
    std::vector<Pages<double>> levels;  // from the blocks up to one total
  };

  void MarkStale(int64_t block) {
    if (is_stale_[block]) return;
    stale_.push_back(block);
    is_stale_[block] = true;
  }
  const Tree& FreshTree(const KeySet& set, double power);

  const int64_t room_;
  std::mutex mutex_;
  std::vector<Tree> trees_;
  bool reads_counts_ = false;  // whether some power is not 0
  Pages<bool> is_stale_;
  std::vector<int64_t> stale_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_PLACE_SAMPLER_H_
