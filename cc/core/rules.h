// The update rules, each written once for any value type V: a float or a vector of floats.
//
// A rule is a struct with
//   kName             the value of the ops' `rule` attribute
//   kSlots            how many state arrays of the variable's shape it keeps
//   kRowState         the type of what else it keeps for each row, if anything
//   kHyperparameters  how many values its constructor reads after the learning rate
//   Update(g, w, state)
// and an entry in AnyRule. One with a row state has, in place of Update or beside it,
//   kNeedsMeanSquare  whether Advance needs the mean square of the row's gradient
//   Advance(state, mean_square), which returns the row's next state
//   ForRow(state), which returns the rule for a row in that state
// Hyperparameters arrive as doubles because 1 - 0.999f is off by 1e-5.
// Names and the order of hyperparameters are stored in users' graphs and must not change.
#ifndef TF_SPARSE_CC_CORE_RULES_H_
#define TF_SPARSE_CC_CORE_RULES_H_

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "cc/core/scalar.h"

namespace tf_sparse {

enum class RowState { kNone, kInt64, kFloat };

// Unsigned, so that a count of any value is safe to raise.
template <class Rule>
using RowValue = std::conditional_t<Rule::kRowState == RowState::kInt64, unsigned long long, float>;

// Hyperparameters: beta_1, beta_2, epsilon, step (from 1; a per-row rule ignores it).
template <bool kAmsgrad, bool kPerRow>
struct Adam {
  static constexpr const char* kName =
      kAmsgrad ? (kPerRow ? "amsgrad_per_row" : "amsgrad") : (kPerRow ? "adam_per_row" : "adam");
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static constexpr RowState kRowState = kPerRow ? RowState::kInt64 : RowState::kNone;
  static constexpr bool kNeedsMeanSquare = false;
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

  TF_SPARSE_HOST_DEVICE static uint64_t Advance(uint64_t count, float) { return count + 1; }

  // (m / c1) / (sqrt(v / c2) + eps) equals sqrt(c2) / c1 * m / (sqrt(v) + eps * sqrt(c2)), so the
  // corrections cost two scalars a row and nothing for each element.
  TF_SPARSE_HOST_DEVICE Adam ForRow(int64_t count) const {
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
  static constexpr RowState kRowState = RowState::kFloat;
  static constexpr bool kNeedsMeanSquare = true;
  static constexpr int kHyperparameters = 2;

  RowWiseAdagrad(double learning_rate, const double* hyper)
      : Sgd(learning_rate, hyper), inside(hyper[0]), outside(hyper[1]) {}

  TF_SPARSE_HOST_DEVICE static float Advance(float sum, float mean_square) {
    return sum + mean_square;
  }

  TF_SPARSE_HOST_DEVICE Sgd ForRow(float sum) const {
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

// Hyperparameters: the accumulator's exponent, which kRoot takes to be 0.5; l1, l2, the l2 of
// shrinkage, and beta. The state is the accumulator, and then the linear term.
template <bool kRoot>
struct Ftrl {
  static constexpr const char* kName = kRoot ? "ftrl" : "ftrl_power";
  static constexpr int kSlots = 2;
  static constexpr RowState kRowState = RowState::kNone;
  static constexpr int kHyperparameters = 5;
  // A linear term of exactly this value marks a weight that FTRL did not compute. It stands for the
  // term with which a zero gradient would leave the weight as it is, at the rate of its next step.
  // After that step the negated mark stands for the term that gives the weight, until that is 0. A
  // stored term would scale the whole weight with each change of the rate, as in a warm-up.
  // The marks are in users' files and must not change.
  static constexpr float kGiven = 0x1p-100f;

  Ftrl(double learning_rate, const double* hyper)
      : inverse_rate(1 / learning_rate),
        exponent(hyper[0]),
        l1(hyper[1]),
        shrinkage(2 * hyper[3]),
        damping(2 * hyper[2] + hyper[4] / learning_rate) {}

  template <class V>
  TF_SPARSE_HOST_DEVICE V Power(const V& x) const {
    return kRoot ? Sqrt(x) : Pow(x, exponent);
  }

  template <class V>
  TF_SPARSE_HOST_DEVICE V WeightOf(const V& z, const V& divisor) const {
    const V zero{}, beyond_l1 = Max(zero, zero - (z + l1)) - Max(zero, z + -l1);
    return beyond_l1 / Max(zero + FLT_MIN, divisor);
  }

  template <class V>
  TF_SPARSE_HOST_DEVICE void Update(const V& g, V& w, V* state) const {
    if (inverse_rate > FLT_MAX) return;  // the rate is 0
    const V zero{}, before = Power(state[0]), after = Power(state[0] = state[0] + g * g);
    const V divisor = after * inverse_rate + damping;
    const V z = state[1] + (g + w * shrinkage - (after - before) * inverse_rate * w);
    const V size = Max(state[1], zero - state[1]);
    if (!AnyEqual(size, kGiven)) {
      w = WeightOf(state[1] = z, divisor);
      return;
    }
    const V signed_l1 = WhereEqual(Max(zero, w), 0, WhereEqual(w, 0, zero, zero + -l1), zero + l1);
    const V pull = WhereEqual(state[1], kGiven, g, g + w * shrinkage);
    const V term = WhereEqual(size, kGiven, pull - w * divisor - signed_l1, z);
    const V moved = WeightOf(term, divisor);
    const V stored = WhereEqual(size, kGiven, WhereEqual(moved, 0, term, zero + -kGiven), z);
    // With a divisor of 0 no linear term gives the weight, so a marked one stays as it is.
    const V stays = WhereEqual(divisor, 0, size, zero);
    w = WhereEqual(stays, kGiven, w, moved);
    state[1] = WhereEqual(stays, kGiven, state[1], stored);
  }

  float inverse_rate, exponent, l1, shrinkage, damping;
};

using AnyRule = std::variant<Adam<false, false>, Adam<false, true>, Adam<true, false>,
                             Adam<true, true>, Adagrad, RowWiseAdagrad, Sgd, Momentum<false>,
                             Momentum<true>, Ftrl<true>, Ftrl<false>>;

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_RULES_H_
