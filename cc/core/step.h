// The arrays that an update writes, and what happens to a merged gradient before its rule.
#ifndef TF_SPARSE_CC_CORE_STEP_H_
#define TF_SPARSE_CC_CORE_STEP_H_

#include <cstdint>

#include "cc/core/rules.h"
#include "cc/core/scalar.h"
#include "cc/core/storage.h"

namespace tf_sparse {

inline constexpr int kMaxSlots = 3;

// A variable and its state as row-major [rows, width] arrays that do not overlap.
struct TableView {
  int64_t rows = 0;
  int64_t width = 0;
  void* weights = nullptr;
  float* slots[kMaxSlots] = {};
  void* row_states = nullptr;           // [rows] of what the rule's kRowState says
  Storage storage = Storage::kFloat32;  // of the weights alone
  RoundingNoise noise = {};
};

// Whether a dense update may ignore the shape, because neither the rule nor the rounding needs it.
template <class Rule>
bool RowsMeanNothing(const TableView& table) {
  return Rule::kRowState == RowState::kNone && table.storage == Storage::kFloat32;
}

struct Prologue {
  float gradient_scale = 1;
  float decay = 0;
  float l2 = 0;

  static Prologue Make(double learning_rate, double scale, double weight_decay, double l2) {
    return {static_cast<float>(scale), static_cast<float>(learning_rate * weight_decay),
            static_cast<float>(l2)};
  }

  template <class V>
  TF_SPARSE_HOST_DEVICE void Apply(V& g, V& w) const {
    g = g * gradient_scale;
    // Skipped when off, or an infinite weight would turn into NaN.
    if (decay != 0 || l2 != 0) {
      w = w - w * decay;
      g = g + w * l2;
    }
  }
};

enum class Duplicates { kSum, kMean };

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_STEP_H_
