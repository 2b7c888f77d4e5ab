#include "cc/tests/check.h"

int main() {
  for (const auto& [name, test] : tf_sparse::all_tests) {
    std::fprintf(stderr, "%s\n", name);
    test();
  }
  std::printf("%zu passed, 0 failed\n", tf_sparse::all_tests.size());
  return tf_sparse::all_tests.empty();
}
