// Runs all the tests, or the one that is named. With --list it prints their names.

#include <string>

#include "cc/tests/check.h"

int main(int count, char** arguments) {
  const std::string chosen = count > 1 ? arguments[1] : "";
  int passed = 0;
  for (const auto& [name, test] : tf_sparse::all_tests) {
    if (chosen == "--list") std::puts(name);
    if (!chosen.empty() && chosen != name) continue;
    std::fprintf(stderr, "%s\n", name);
    test();
    ++passed;
  }
  if (chosen == "--list") return 0;
  std::printf("%d passed, 0 failed\n", passed);
  return passed == 0;
}
