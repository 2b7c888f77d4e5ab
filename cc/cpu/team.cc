#include "cc/cpu/team.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

namespace tf_sparse {
namespace {

constexpr std::chrono::microseconds kHelperPatience{200};

// Linux often wakes a helper on the caller's own processor, because TensorFlow's other threads
// spin for a moment before they sleep, and takes milliseconds to part the two. That is a whole
// update at half speed. So the helper steps aside, and at once gets back all the processors it had.
#ifdef __linux__
int CurrentProcessor() { return sched_getcpu(); }

void LeaveProcessor(int processor) {
  cpu_set_t allowed;
  if (processor < 0 || processor >= CPU_SETSIZE) return;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(processor, &others);
  if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof(others), &others) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}
#else
int CurrentProcessor() { return -1; }
void LeaveProcessor(int) {}
#endif

}  // namespace

struct Team::Shared {
  // Tasks are numbered on through all phases, so that a late helper cannot mistake the phase.
  std::atomic<int64_t> offered{0};
  std::atomic<int64_t> claimed{0};
  std::atomic<int64_t> finished{0};
  std::atomic<int> helpers{0};
  std::atomic<int> callers_processor{-1};
  std::atomic<bool> dismissed{false};
  // Written between phases and read only with a claim in hand.
  const std::function<void(int64_t)>* task = nullptr;
  int64_t first = 0;
  // Whoever sets `failed` writes `failure`, which the caller reads after the phase.
  std::atomic<bool> failed{false};
  std::exception_ptr failure;

  // Returns whether there was anything to do.
  bool Work() {
    bool worked = false;
    for (int64_t next = claimed.load(); next < offered.load();) {
      if (!claimed.compare_exchange_weak(next, next + 1)) continue;
      try {
        (*task)(next - first);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
      ++finished;
      worked = true;
      next = claimed.load();
    }
    return worked;
  }

  void Help() {
    using Clock = std::chrono::steady_clock;
    if (!dismissed.load() && CurrentProcessor() == callers_processor.load()) {
      LeaveProcessor(callers_processor.load());
    }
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
  const int64_t missing = std::min<int64_t>(threads_, tasks) - 1 - shared.helpers.load();
  if (missing > 0) {
    shared.callers_processor = CurrentProcessor();
    for (int i = 0; i < missing; ++i) {
      ++shared.helpers;
      try {
        schedule_([keep_alive = shared_] { keep_alive->Help(); });
      } catch (const std::exception&) {
        --shared.helpers;  // the caller does its share
      }
    }
    std::this_thread::yield();  // to a helper that woke on this processor
  }
  shared.Work();
  while (shared.finished.load() < shared.first + tasks) std::this_thread::yield();
  if (shared.failed.exchange(false)) std::rethrow_exception(std::exchange(shared.failure, nullptr));
}

void ScheduleOnNewThread(std::function<void()> helper) { std::thread(std::move(helper)).detach(); }

}  // namespace tf_sparse
