#include "cc/cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace tf_sparse {
namespace {

constexpr std::chrono::microseconds kHelperPatience{200};

}  // namespace

struct Team::Shared {
  // Tasks are numbered on through all phases, so that a late helper cannot mistake the phase.
  std::atomic<int64_t> offered{0};
  std::atomic<int64_t> claimed{0};
  std::atomic<int64_t> finished{0};
  std::atomic<int> helpers{0};
  std::atomic<bool> dismissed{false};
  // Written between phases and read only with a claim in hand.
  const std::function<void(int64_t)>* task = nullptr;
  int64_t first = 0;

  // Returns whether there was anything to do.
  bool Work() {
    bool worked = false;
    for (int64_t next = claimed.load(); next < offered.load();) {
      if (!claimed.compare_exchange_weak(next, next + 1)) continue;
      (*task)(next - first);
      ++finished;
      worked = true;
      next = claimed.load();
    }
    return worked;
  }

  void Help() {
    using Clock = std::chrono::steady_clock;
    auto idle_since = Clock::now();
    while (!dismissed.load()) {
      if (Work()) {
        idle_since = Clock::now();
      } else if (Clock::now() - idle_since > kHelperPatience) {
        break;
      } else {
        std::this_thread::yield();
      }
    }
    --helpers;
  }
};

Team::Team(int threads, Schedule schedule, Isa isa)
    : threads_(std::max(threads, 1)), schedule_(std::move(schedule)), isa_(isa) {}

Team::~Team() {
  if (shared_) shared_->dismissed = true;
}

void Team::ForEach(int64_t tasks, const std::function<void(int64_t)>& task) {
  if (tasks <= 1 || threads_ == 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  if (!shared_) shared_ = std::make_shared<Shared>();
  Shared& shared = *shared_;
  shared.task = &task;
  shared.first = shared.offered.load();
  shared.offered += tasks;
  for (int64_t missing = std::min<int64_t>(threads_, tasks) - 1 - shared.helpers.load();
       missing > 0; --missing) {
    ++shared.helpers;
    schedule_([keep_alive = shared_] { keep_alive->Help(); });
  }
  shared.Work();
  while (shared.finished.load() < shared.first + tasks) std::this_thread::yield();
}

void ScheduleOnNewThread(std::function<void()> helper) { std::thread(std::move(helper)).detach(); }

}  // namespace tf_sparse
