// A variable together with its key index, and the locks under which both may be used.
//
// The variable's own lock guards its index too. So a lookup that holds it finds a key's row and
// copies that with no admission in between, and never sees the row of another key.
#ifndef TF_SPARSE_CC_KERNELS_INDEXED_VARIABLE_H_
#define TF_SPARSE_CC_KERNELS_INDEXED_VARIABLE_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "cc/cpu/key_index.h"
#include "cc/kernels/locked_variables.h"
#include "cc/kernels/shard_rows.h"
#include "cc/kernels/tensors.h"
#include "cc/kernels/variable_registry.h"
#include "tensorflow/core/platform/refcount.h"

namespace tf_sparse {

struct IndexOfVariable {
  struct State {
    tensorflow::core::WeakPtr<tensorflow::Var> variable;
    double value;
  };

  KeyIndex index;
  int64_t rows = 0;               // that the tables cover
  std::vector<bool> has_evicted;  // by table
  std::mutex writer;              // guards `states`, and is taken before any variable's lock
  std::vector<State> states;
};

using IndexRegistry = VariableRegistry<IndexOfVariable>;

// The variable that is an op's input 0, with its index. Its locks are held for as long as it lives.
class IndexedVariable {
 public:
  absl::Status LockToRead(tensorflow::OpKernelContext* context) {
    TF_RETURN_IF_ERROR(Find(context));
    reading_.emplace(*variable_->mu());
    return ViewWeights();
  }

  // Locks the attached state too, after attaching `added` if there is one.
  absl::Status LockToWrite(tensorflow::OpKernelContext* context,
                           std::optional<IndexOfVariable::State> added = std::nullopt) {
    TF_RETURN_IF_ERROR(Find(context));
    writing_ = std::unique_lock(entry->writer);
    auto& states = entry->states;
    variables_.Add(variable_.GetNewRef());
    std::vector<double> values;
    const auto add = [&](const IndexOfVariable::State& state) {
      auto variable = state.variable.GetNewRef();
      if (!variable) return false;
      variables_.Add(std::move(variable));
      values.push_back(state.value);
      return true;
    };
    states.erase(std::remove_if(states.begin(), states.end(), std::not_fn(add)), states.end());
    if (added) add(*added);
    TF_RETURN_IF_ERROR(variables_.LockAdded(""));
    const auto copy = [&](auto... arguments) { return rows->Copy(arguments...); };
    for (bool prepared : {false, true}) {  // the dtypes must be known before any copy
      if (prepared) TF_RETURN_IF_ERROR(variables_.PrepareToWrite(context, true, copy));
      TF_RETURN_IF_ERROR(ViewWeights());
      for (size_t i = 0; i < values.size(); ++i) {
        TF_RETURN_IF_ERROR(ViewState(variables_.tensor(1 + i), values[i]));
      }
    }
    if (added) states.push_back(std::move(*added));
    return absl::OkStatus();
  }

  KeyIndex& index() { return entry->index; }
  const tensorflow::Tensor& weights() { return *variable_->tensor(); }

  std::shared_ptr<IndexOfVariable> entry;
  ShardArrays arrays;
  std::unique_ptr<ShardRows> rows;

 private:
  absl::Status Find(tensorflow::OpKernelContext* context) {
    TF_RETURN_IF_ERROR(FindVariable(context, 0, "", &variable_));
    entry = IndexRegistry::Get().Find(variable_.get());
    if (!entry) return Refuse("", "the variable is not that of a dynamic table.");
    if (context->device()->attributes().device_type() != "GPU") {
      rows = std::make_unique<RowsOnHost>(context, entry->index, arrays);
    } else if (GpuWork::make) {
      rows = std::make_unique<RowsOnGpu>(context, entry->index, arrays);
    } else {
      return Refuse("", "a dynamic table on a GPU needs a build with the CUDA kernels.");
    }
    return absl::OkStatus();
  }

  absl::Status ViewWeights() {
    const tensorflow::Tensor& tensor = weights();
    const std::optional<Storage> storage = StorageOf(tensor.dtype());
    if (!tensor.IsInitialized() || !storage || tensor.dims() != 2 ||
        tensor.dim_size(0) < entry->rows) {
      return Refuse("", "a dynamic table's variable must be a matrix of at least ", entry->rows,
                    " rows of float32, float16 or bfloat16.");
    }
    arrays = {{tensor.data(), tensor.dim_size(1) * ElementBytes(*storage)}, *storage, {}};
    return absl::OkStatus();
  }

  absl::Status ViewState(const tensorflow::Tensor& tensor, double value) {
    const bool counts = tensor.dtype() == tensorflow::DT_INT64;
    if ((counts ? value != 0 : tensor.dtype() != tensorflow::DT_FLOAT) || tensor.dims() == 0 ||
        tensor.dim_size(0) < entry->rows) {
      return Refuse("", "a dynamic table's state must have at least ", entry->rows,
                    " rows of float32, or of int64 that start at 0.");
    }
    const std::vector<float> fresh(RowWidth(tensor) * (counts ? 2 : 1), value);
    const char* const bytes = reinterpret_cast<const char*>(fresh.data());
    const int64_t row_bytes = fresh.size() * sizeof(float);
    arrays.states.push_back({{tensor.data(), row_bytes}, {bytes, bytes + row_bytes}});
    return absl::OkStatus();
  }

  tensorflow::core::RefCountPtr<tensorflow::Var> variable_;
  std::optional<tensorflow::tf_shared_lock> reading_;
  std::unique_lock<std::mutex> writing_;
  LockedVariables variables_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_INDEXED_VARIABLE_H_
