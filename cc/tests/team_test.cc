#include "cc/cpu/team.h"

#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#include "cc/tests/check.h"

namespace tf_sparse {
namespace {

TEST(EachTaskRunsOnceAndPhasesDoNotOverlap) {
  Team team(4, ScheduleOnNewThread);
  std::vector<int> runs(50);
  for (int phase = 0; phase < 500; ++phase) {
    // Another task wrote this element in the last phase.
    team.ForEach(50, [&](int64_t i) { CHECK(runs[(i + phase) % 50]++ == phase); });
    if (phase % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (int count : runs) CHECK(count == 500);
}

TEST(HelpersTakePart) {
  Team team(3, ScheduleOnNewThread);
  std::atomic<int> waiting{0};
  team.ForEach(3, [&](int64_t) {
    for (++waiting; waiting < 3;) std::this_thread::yield();
  });
  CHECK(waiting == 3);
}

TEST(WhatAHelperThrowsReachesTheCallerAndTheTeamGoesOn) {
  Team team(3, ScheduleOnNewThread);
  const auto caller = std::this_thread::get_id();
  std::atomic<int> waiting{0};
  bool caught = false;
  try {
    team.ForEach(3, [&](int64_t) {
      for (++waiting; waiting < 3;) std::this_thread::yield();
      if (std::this_thread::get_id() != caller) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    caught = true;
  }
  team.ForEach(7, [&](int64_t) { ++waiting; });
  CHECK(caught && waiting == 10);
}

TEST(APoolThatCannotStartAHelperLeavesTheWorkToTheCaller) {
  int runs = 0;
  Team(4, [](auto) { throw std::bad_alloc(); }).ForEach(10, [&](int64_t) { ++runs; });
  CHECK(runs == 10);
}

TEST(ABusyPoolDelaysNothing) {
  std::vector<std::function<void()>> late;
  int runs = 0;
  Team(4, [&](auto helper) { late.push_back(helper); }).ForEach(10, [&](int64_t) { ++runs; });
  CHECK(runs == 10 && late.size() == 3);
  for (const auto& helper : late) helper();
  CHECK(runs == 10);
}

}  // namespace
}  // namespace tf_sparse
