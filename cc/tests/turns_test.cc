#include "cc/cpu/turns.h"

#include <future>
#include <thread>

#include "cc/tests/check.h"

namespace tf_sparse {
namespace {

TEST(ATurnWaitsOnlyForItsOwnTables) {
  Turns turns;
  std::vector<int> begun;
  const auto take = [&](int name, Turns::Tables tables) {
    turns.Take(tables, [&begun, name] { begun.push_back(name); });
  };
  take(1, {7}), take(2, {7, 8}), take(3, {8}), take(4, {7});
  CHECK((begun == std::vector{1, 3}));
  turns.End({8}), turns.End({7});
  CHECK((begun == std::vector{1, 3, 2}));
  turns.End({7, 8});
  CHECK((begun == std::vector{1, 3, 2, 4}));
}

TEST(ThreadsThatTakeTurnsLoseNoWrite) {
  Turns turns;
  int64_t tables[3] = {};
  const auto write = [&](const Turns::Tables& wanted) {
    for (int step = 0; step < 2000; ++step) {
      const auto begun = std::make_shared<std::promise<void>>();
      std::future<void> waiting = begun->get_future();
      turns.Take(wanted, [begun] { begun->set_value(); });
      waiting.wait();
      for (int64_t table : wanted) ++tables[table];
      turns.End(wanted);
    }
  };
  std::thread first(write, Turns::Tables{0, 1}), second(write, Turns::Tables{2, 1});
  write({2, 0});
  first.join(), second.join();
  for (int64_t writes : tables) CHECK(writes == 4000);
}

}  // namespace
}  // namespace tf_sparse
