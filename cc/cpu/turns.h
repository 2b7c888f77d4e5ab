// Lets those who write tables, or read them whole, take turns. Tables go by number.
//
// Nobody blocks here: a step that has to wait leaves a callback. If it kept its thread instead, a
// few waiting steps could take all the threads that the one whose turn it is needs to finish.
#ifndef TF_SPARSE_CC_CPU_TURNS_H_
#define TF_SPARSE_CC_CPU_TURNS_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

namespace tf_sparse {

class Turns {
 public:
  using Tables = std::vector<int64_t>;

  // Calls `begin` once all the tables are free, and marks them as taken: at once, or else within
  // the End that frees them. It takes all or none, so two callers cannot hold each other up.
  void Take(Tables tables, std::function<void()> begin) {
    {
      const std::lock_guard lock(mutex_);
      if (!TryToTake(tables)) {
        waiting_.push_back({std::move(tables), std::move(begin)});
        return;
      }
    }
    begin();
  }

  // Those who have waited longest come first, so a thread that steps without a pause starves none.
  void End(const Tables& tables) {
    std::list<Waiter> next;
    {
      const std::lock_guard lock(mutex_);
      const auto ends = [&](int64_t table) { return Has(tables, table); };
      taken_.erase(std::remove_if(taken_.begin(), taken_.end(), ends), taken_.end());
      for (auto at = waiting_.begin(); at != waiting_.end();) {
        const auto waiter = at++;
        if (TryToTake(waiter->tables)) next.splice(next.end(), waiting_, waiter);
      }
    }
    for (Waiter& waiter : next) waiter.begin();
  }

 private:
  struct Waiter {
    Tables tables;
    std::function<void()> begin;
  };

  static bool Has(const Tables& tables, int64_t table) {
    return std::find(tables.begin(), tables.end(), table) != tables.end();
  }

  bool TryToTake(const Tables& tables) {
    for (int64_t table : tables) {
      if (Has(taken_, table)) return false;
    }
    taken_.insert(taken_.end(), tables.begin(), tables.end());
    return true;
  }

  std::mutex mutex_;
  Tables taken_;
  std::list<Waiter> waiting_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_TURNS_H_
