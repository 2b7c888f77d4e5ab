// The CPU core on NumPy arrays, for checks and benchmarks that pick the instruction set and the
// thread count or run without TensorFlow. Private: nothing here is part of the package's API.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "cc/core/rule_info.h"
#include "cc/cpu/apply.h"

namespace tf_sparse {
namespace {

namespace py = pybind11;

void Require(bool condition, const std::string& message) {
  if (!condition) throw py::value_error(message);
}

// Takes the array as it is. A conversion would make a copy and lose the update.
template <class T>
py::array_t<T> Exactly(const py::handle& array, const std::vector<py::ssize_t>& shape,
                       const std::string& name) {
  Require(py::isinstance<py::array_t<T, py::array::c_style>>(array),
          name + " must be a contiguous " + std::string(py::str(py::dtype::of<T>())) + " array.");
  const auto typed = py::reinterpret_borrow<py::array_t<T>>(array);
  Require(std::vector<py::ssize_t>(typed.shape(), typed.shape() + typed.ndim()) == shape,
          name + " has the wrong shape.");
  return typed;
}

Isa IsaNamed(const std::string& name) {
  for (Isa isa : SupportedIsas()) {
    if (name == IsaName(isa)) return isa;
  }
  throw py::value_error("This processor has no instruction set named '" + name + "'.");
}

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (Isa isa : SupportedIsas()) names.push_back(IsaName(isa));
  return names;
}

void Apply(const std::string& rule_name, const py::array& weights,
           const std::vector<py::array>& states, const py::array& gradient,
           const std::optional<py::array>& ids, const std::vector<double>& hyperparameters,
           double learning_rate, double gradient_scale, double weight_decay, double l2, bool mean,
           const std::string& isa, int threads) {
  const std::string error = RuleCallError(rule_name, states.size(), hyperparameters.size());
  Require(error.empty(), error);
  const RuleInfo info = *FindRule(rule_name);
  Require(weights.ndim() == 2, "weights must be a matrix.");

  TableView table;
  table.rows = weights.shape(0);
  table.width = weights.shape(1);
  table.weights = Exactly<float>(weights, {table.rows, table.width}, "weights").mutable_data();
  for (int s = 0; s < info.slots; ++s) {
    table.slots[s] = Exactly<float>(states[s], {table.rows, table.width}, "state").mutable_data();
  }
  if (info.row_state == RowState::kInt64) {
    table.row_states = Exactly<int64_t>(states.back(), {table.rows}, "counts").mutable_data();
  } else if (info.row_state == RowState::kFloat) {
    table.row_states = Exactly<float>(states.back(), {table.rows}, "squares").mutable_data();
  }
  const int64_t count = ids ? ids->size() : table.rows;
  const float* values = Exactly<float>(gradient, {count, table.width}, "gradient").data();
  const int64_t* id_data = ids ? Exactly<int64_t>(*ids, {count}, "ids").data() : nullptr;
  Require(!ids || count <= kMaxIds, "There are too many ids.");

  const AnyRule rule = info.make(learning_rate, hyperparameters.data());
  const Prologue prologue = Prologue::Make(learning_rate, gradient_scale, weight_decay, l2);
  Team team(threads, ScheduleOnNewThread, IsaNamed(isa));
  const py::gil_scoped_release released;
  if (!ids) return ApplyDense(rule, prologue, table, values, team);
  SortedIds sorted;
  const int64_t bad = sorted.Sort(id_data, count, table.rows - 1, team);
  if (bad >= 0) throw py::value_error("id " + std::to_string(id_data[bad]) + " is out of range.");
  ApplyRows(rule, prologue, table, sorted, {values, count, table.width},
            mean ? Duplicates::kMean : Duplicates::kSum, team);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.def("instruction_sets", InstructionSets, "What this processor supports, the best last.");
  module.def("apply", Apply, "Applies a rule in place. With ids=None the gradient is dense.",
             py::arg("rule"), py::arg("weights").noconvert(), py::arg("states").noconvert(),
             py::arg("gradient"), py::arg("ids"), py::kw_only(), py::arg("hyperparameters"),
             py::arg("learning_rate"), py::arg("gradient_scale") = 1.0,
             py::arg("weight_decay") = 0.0, py::arg("l2") = 0.0, py::arg("mean") = false,
             py::arg("isa") = InstructionSets().back(), py::arg("threads") = 1);
}

}  // namespace tf_sparse
