// Seeded inputs that several tests use.
#ifndef TF_SPARSE_CC_TESTS_INPUTS_H_
#define TF_SPARSE_CC_TESTS_INPUTS_H_

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "cc/cpu/isa.h"

namespace tf_sparse {

inline constexpr int64_t kWidths[] = {1, 3, 4, 9, 24, 50, 64, 385, 769};

inline std::mt19937_64 generator(0);

inline std::vector<Isa> Isas() {
  std::vector<Isa> isas = SupportedIsas();
  if (isas.back() != Isa::kAvx512) isas.push_back(Isa::kAvx512);  // see BUILD
  return isas;
}

// Small ids are far more frequent than large ones.
inline std::vector<int64_t> SkewedIds(int64_t count, int64_t max_id) {
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids)
    id = generator() % (static_cast<uint64_t>(max_id) + 1) >> generator() % 16;
  return ids;
}

inline std::vector<float> Floats(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(0.1f, 1)(generator);
  return values;
}

inline bool Near(double actual, double expected) {
  return std::abs(actual - expected) <= 5e-6 * (1 + std::abs(expected));
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_TESTS_INPUTS_H_
