// The update rules, each written once for any value type V: a float or a vector of floats.
//
// A rule is a struct with
//   kName             the value of the ops' `rule` attribute
//   kSlots            how many state arrays of the variable's shape it keeps
//   kRowState         what else it keeps for each row
//   kHyperparameters  how many values its constructor reads after the learning rate
//   Update(g, w, state)
// and an entry in AnyRule. Hyperparameters arrive as doubles because 1 - 0.999f is off by 1e-5.
// Names and the order of hyperparameters are stored in users' graphs and must not change.
#ifndef TF_SPARSE_CC_CORE_RULES_H_
#define TF_SPARSE_CC_CORE_RULES_H_

#include <cmath>
#include <cstdint>
#include <variant>

#include "cc/core/scalar.h"

namespace tf_sparse {

enum class RowState {
  kNone,
  kCount,    // an int64 count of updates; ForCount(n) gives the rule for a row's nth update
  kSquares,  // a float sum of each gradient's mean square; ForSquares(sum) gives the row's rule
};

// Hyperparameters: beta_1, beta_2, epsilon, step (from 1; a per-row rule ignores it).
template <bool kAmsgrad, bool kPerRow>
struct Adam {
  static constexpr const char* kName =
      kAmsgrad ? (kPerRow ? "amsgrad_per_row" : "amsgrad") : (kPerRow ? "adam_per_row" : "adam");
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static constexpr RowState kRowState = kPerRow ? RowState::kCount : RowState::kNone;
  static constexpr int kHyperparameters = 4;

  Adam(double learning_rate, const double* hyper)
      : rate_1(1 - hyper[0]),
        rate_2(1 - hyper[1]),
        log_beta_1(std::log(hyper[0])),
        log_beta_2(std::log(hyper[1])),
        epsilon(hyper[2]),
        alpha(kPerRow ? learning_rate
                      : learning_rate * std::sqrt(1 - std::pow(hyper[1], hyper[3])) /
                            (1 - std::pow(hyper[0], hyper[3]))) {}

  // (m / c1) / (sqrt(v / c2) + eps) equals sqrt(c2) / c1 * m / (sqrt(v) + eps * sqrt(c2)), so the
  // corrections cost two scalars a row and nothing for each element.
  TF_SPARSE_HOST_DEVICE Adam ForCount(int64_t count) const {
    const float t = static_cast<float>(count);
    const float root_c2 = Sqrt(-expm1f(t * log_beta_2));
    Adam corrected = *this;
    corrected.alpha = alpha * root_c2 / -expm1f(t * log_beta_1);
    corrected.epsilon = epsilon * root_c2;
    return corrected;
  }

  template <class V>
  TF_SPARSE_HOST_DEVICE void Update(const V& g, V& w, V* state) const {
    state[0] = state[0] + (g - state[0]) * rate_1;
    state[1] = state[1] + (g * g - state[1]) * rate_2;
    if constexpr (kAmsgrad) state[2] = Max(state[2], state[1]);
    w = w - state[0] * alpha / (Sqrt(state[kSlots - 1]) + epsilon);
  }

  float rate_1, rate_2, log_beta_1, log_beta_2, epsilon, alpha;
};

// Hyperparameters: the epsilon inside the root, the epsilon outside it.
struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr int kSlots = 1;
  static constexpr RowState kRowState = RowState::kNone;
  static constexpr int kHyperparameters = 2;

  Adagrad(double learning_rate, const double* hyper)
      : learning_rate(learning_rate), inside(hyper[0]), outside(hyper[1]) {}

  template <class V>
  TF_SPARSE_HOST_DEVICE void Update(const V& g, V& w, V* state) const {
    state[0] = state[0] + g * g;
    w = w - g * learning_rate / (Sqrt(state[0] + inside) + outside);
  }

  float learning_rate, inside, outside;
};

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = 0;
  static constexpr RowState kRowState = RowState::kNone;
  static constexpr int kHyperparameters = 0;

  Sgd(double learning_rate, const double*) : learning_rate(learning_rate) {}

  template <class V>
  TF_SPARSE_HOST_DEVICE void Update(const V& g, V& w, V*) const {
    w = w - g * learning_rate;
  }

  float learning_rate;
};

// Hyperparameters: those of Adagrad.
struct RowWiseAdagrad : Sgd {
  static constexpr const char* kName = "adagrad_row_wise";
  static constexpr RowState kRowState = RowState::kSquares;
  static constexpr int kHyperparameters = 2;

  RowWiseAdagrad(double learning_rate, const double* hyper)
      : Sgd(learning_rate, hyper), inside(hyper[0]), outside(hyper[1]) {}

  TF_SPARSE_HOST_DEVICE Sgd ForSquares(float sum) const {
    Sgd scaled = *this;
    scaled.learning_rate = learning_rate / (Sqrt(sum + inside) + outside);
    return scaled;
  }

  float inside, outside;
};

// Hyperparameter: momentum.
template <bool kNesterov>
struct Momentum {
  static constexpr const char* kName = kNesterov ? "nesterov" : "momentum";
  static constexpr int kSlots = 1;
  static constexpr RowState kRowState = RowState::kNone;
  static constexpr int kHyperparameters = 1;

  Momentum(double learning_rate, const double* hyper)
      : learning_rate(learning_rate), momentum(hyper[0]) {}

  template <class V>
  TF_SPARSE_HOST_DEVICE void Update(const V& g, V& w, V* state) const {
    state[0] = state[0] * momentum - g * learning_rate;
    w = w + (kNesterov ? state[0] * momentum - g * learning_rate : state[0]);
  }

  float learning_rate, momentum;
};

using AnyRule =
    std::variant<Adam<false, false>, Adam<false, true>, Adam<true, false>, Adam<true, true>,
                 Adagrad, RowWiseAdagrad, Sgd, Momentum<false>, Momentum<true>>;

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_RULES_H_
