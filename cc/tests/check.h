// Just enough of a test framework. GoogleTest would have to be downloaded.
#ifndef TF_SPARSE_CC_TESTS_CHECK_H_
#define TF_SPARSE_CC_TESTS_CHECK_H_

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

namespace tf_sparse {

inline std::vector<std::pair<const char*, void (*)()>> all_tests;

#define TEST(name)                                                       \
  void name();                                                           \
  const bool name##_added = (all_tests.emplace_back(#name, name), true); \
  void name()

#define CHECK(condition)                                                       \
  do {                                                                         \
    if (!(condition)) {                                                        \
      std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                            \
    }                                                                          \
  } while (false)

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_TESTS_CHECK_H_
