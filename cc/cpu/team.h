// The threads that share one op: the caller, and helpers borrowed from somebody else's pool.
#ifndef TF_SPARSE_CC_CPU_TEAM_H_
#define TF_SPARSE_CC_CPU_TEAM_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "cc/cpu/isa.h"

namespace tf_sparse {

// An update is several parallel phases of some 100 microseconds each, about as long as it takes to
// wake a thread. So a helper, once awake, stays for the next phase if that comes soon. The caller
// never waits for a helper that has not begun, so a busy pool delays nothing and cannot deadlock.
class Team {
 public:
  // Must run its argument on another thread, sooner or later; that may be after the team is gone.
  using Schedule = std::function<void(std::function<void()>)>;

  Team(int threads, Schedule schedule, Isa isa = SupportedIsas().back());
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int threads() const { return threads_; }
  Isa isa() const { return isa_; }

  // Calls task(i) for each i in [0, tasks), in any order, and returns when all are done. What a
  // task throws, on any thread, is thrown here once no task is running; later ones may be skipped.
  void ForEach(int64_t tasks, const std::function<void(int64_t)>& task);

  // The same, but on the caller alone unless the work is `worth_threads`.
  void ForEachIf(bool worth_threads, int64_t tasks, const std::function<void(int64_t)>& task) {
    if (worth_threads) return ForEach(tasks, task);
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }

 private:
  struct Shared;

  const int threads_;
  const Schedule schedule_;
  const Isa isa_;
  std::shared_ptr<Shared> shared_;
};

// A Schedule for callers without a pool: it starts a thread for each helper.
void ScheduleOnNewThread(std::function<void()> helper);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_TEAM_H_
