// Tells an update which rows of its gradient are those of drawn negatives.
//
// Every int64 is a key, so slices have no bit to spare for that, and their way to the update may
// lead out of a loop or a function. But a tape only ever lays slices end to end. So the backward
// pass notes the run of ids that it gives, and the update looks for that run among its own. A note
// whose gradient is never applied lapses, unless true ids happen to repeat its run before that.
#ifndef TF_SPARSE_CC_CPU_DRAWN_RUNS_H_
#define TF_SPARSE_CC_CPU_DRAWN_RUNS_H_

#include <algorithm>
#include <cstdint>
#include <list>
#include <mutex>
#include <vector>

#include "cc/cpu/keys.h"

namespace tf_sparse {

class DrawnRuns {
 public:
  // A note outlasts the updates of this many other replicas, and this many words of later notes.
  static constexpr int64_t kMostMisses = 64, kMostWords = 1 << 23;

  void Note(int64_t stack, Keys ids) {
    if (ids.count == 0) return;
    const std::lock_guard lock(mutex_);
    while (words_ > kMostWords) Erase(runs_.begin());
    runs_.push_back({stack, {ids.data, ids.data + ids.count * ids.words}});
    words_ += runs_.back().words.size();
  }

  // Writes 0 for each id in a noted run, and 1 for the others. It uses those notes up.
  void Take(int64_t stack, Keys ids, int64_t* occurrences) {
    std::fill_n(occurrences, ids.count, 1);
    const std::lock_guard lock(mutex_);
    for (auto run = runs_.begin(); run != runs_.end();) {
      const bool is_over = run->stack == stack &&
                           (Mark(run->words, ids, occurrences) || ++run->misses > kMostMisses);
      run = is_over ? Erase(run) : std::next(run);
    }
  }

 private:
  struct Run {
    int64_t stack;
    std::vector<int64_t> words;
    int64_t misses = 0;
  };

  // Marks the first stretch of unmarked ids that equals the run, and returns whether there is one.
  static bool Mark(const std::vector<int64_t>& run, Keys ids, int64_t* occurrences) {
    const int64_t length = run.size() / ids.words;
    for (int64_t first = 0; length > 0 && first + length <= ids.count; ++first) {
      int64_t* const marks = occurrences + first;
      if (ids.Key(first) == run[0] && marks[0] &&
          std::equal(run.begin(), run.begin() + length * ids.words, ids.data + first * ids.words) &&
          std::count(marks, marks + length, 0) == 0) {
        std::fill_n(marks, length, 0);
        return true;
      }
    }
    return false;
  }

  std::list<Run>::iterator Erase(std::list<Run>::iterator run) {
    words_ -= run->words.size();
    return runs_.erase(run);
  }

  std::mutex mutex_;
  std::list<Run> runs_;
  int64_t words_ = 0;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_DRAWN_RUNS_H_
