// Adds up the terms of a row in an order that no instruction set changes.
#ifndef TF_SPARSE_CC_CPU_LANE_SUM_H_
#define TF_SPARSE_CC_CPU_LANE_SUM_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cc/cpu/lanes.h"

namespace tf_sparse {

// Keeps eight partial sums, however many floats N a register holds, and a ninth for what is left.
template <int N>
class LaneSum {
 public:
  // Adds `count` terms. term(Lanes<K>{}, i) gives K of them, from the ith on.
  template <class Term>
  void Add(int64_t count, const Term& term) {
    int64_t i = 0;
    while (i + kSums <= count) {
      for (auto& sum : sums_) sum = sum + term(sum, std::exchange(i, i + kLanes));
    }
    for (; i < count; ++i) rest_ += term(Lanes<1>{}, i).raw[0];
  }

  float Total() const {
    const auto at = [&](int i) { return sums_[i / kLanes].raw[i % kLanes]; };
    return rest_ + (((at(0) + at(4)) + (at(2) + at(6))) + ((at(1) + at(5)) + (at(3) + at(7))));
  }

 private:
  static constexpr int kSums = 8, kLanes = std::min(N, kSums);

  Lanes<kLanes> sums_[kSums / kLanes] = {};
  float rest_ = 0;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_LANE_SUM_H_
