// Finds a rule by name, for callers that learn it at run time.
#ifndef TF_SPARSE_CC_CORE_RULE_INFO_H_
#define TF_SPARSE_CC_CORE_RULE_INFO_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "cc/core/rules.h"

namespace tf_sparse {

struct RuleInfo {
  const char* name;
  int slots;
  RowState row_state;
  int hyperparameters;
  AnyRule (*make)(double learning_rate, const double* hyperparameters);
};

template <size_t kIndex = 0>
std::optional<RuleInfo> FindRule(std::string_view name) {
  if constexpr (kIndex == std::variant_size_v<AnyRule>) {
    return std::nullopt;
  } else {
    using Rule = std::variant_alternative_t<kIndex, AnyRule>;
    if (name != Rule::kName) return FindRule<kIndex + 1>(name);
    return RuleInfo{Rule::kName, Rule::kSlots, Rule::kRowState, Rule::kHyperparameters,
                    [](double rate, const double* hyper) { return AnyRule(Rule(rate, hyper)); }};
  }
}

// What is wrong with calling the rule `name` with this many inputs; empty if nothing is.
inline std::string RuleCallError(const std::string& name, int states, int hyperparameters) {
  const std::optional<RuleInfo> rule = FindRule(name);
  if (!rule) return "There is no update rule named '" + name + "'.";
  const int expected_states = rule->slots + (rule->row_state != RowState::kNone);
  if (states == expected_states && hyperparameters == rule->hyperparameters) return "";
  return "Rule '" + name + "' takes " + std::to_string(expected_states) + " state variables and " +
         std::to_string(rule->hyperparameters) + " hyperparameters, but received " +
         std::to_string(states) + " and " + std::to_string(hyperparameters) + ".";
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_RULE_INFO_H_
