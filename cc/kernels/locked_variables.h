// Exclusive, in-place access to resource variables, by the protocol in TensorFlow's resource_var.h.
//
// TensorFlow's training_op_helpers.h is not used because it copies a variable as type T before
// anyone has checked its dtype, which ends the process on a mismatch, and because its dense form
// copies a copy-on-read variable at every step.
#ifndef TF_SPARSE_CC_KERNELS_LOCKED_VARIABLES_H_
#define TF_SPARSE_CC_KERNELS_LOCKED_VARIABLES_H_

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_sparse {

inline absl::Status Uninitialised(const std::string& table, int input, absl::string_view detail) {
  const std::string name = input == 0 ? "the variable" : absl::StrCat("state variable ", input - 1);
  return absl::FailedPreconditionError(
      Refuse(table, name, " is uninitialised or was deleted. Assign it a value first. ", detail)
          .message());
}

inline absl::Status FindVariable(tensorflow::OpKernelContext* context, int input,
                                 const std::string& table,
                                 tensorflow::core::RefCountPtr<tensorflow::Var>* variable) {
  const tensorflow::Tensor& handles = context->input(input);
  if (handles.NumElements() != 1) return Refuse(table, "input ", input, " is not one variable.");
  const absl::Status found =
      tensorflow::LookupResource(context, handles.flat<tensorflow::ResourceHandle>()(0), variable);
  return found.ok() ? found : Uninitialised(table, input, found.message());
}

class LockedVariables {
 public:
  // Locks the variables behind inputs [0, count) for as long as this object lives.
  absl::Status Lock(tensorflow::OpKernelContext* context, int count, const std::string& table) {
    for (int i = 0; i < count; ++i) {
      TF_RETURN_IF_ERROR(FindVariable(context, i, table, &variables_.emplace_back()));
    }
    return LockAdded(table);
  }

  // Add and then LockAdded lock variables that are not the op's inputs.
  void Add(tensorflow::core::RefCountPtr<tensorflow::Var> variable) {
    variables_.push_back(std::move(variable));
  }

  absl::Status LockAdded(const std::string& table) {
    const int count = variables_.size();
    std::vector<decltype(variables_[0]->mu())> mutexes;
    for (auto& variable : variables_) mutexes.push_back(variable->mu());
    // TensorFlow's order, so that its ops and ours cannot deadlock.
    std::sort(mutexes.begin(), mutexes.end(), std::less<>());
    if (std::adjacent_find(mutexes.begin(), mutexes.end()) != mutexes.end()) {
      return Refuse(table, "the variable and its state must all be different variables, but one ",
                    "was passed twice.");
    }
    locks_.reserve(count);
    for (auto* mutex : mutexes) locks_.emplace_back(*mutex);
    for (int i = 0; i < count; ++i) {
      if (!variables_[i]->is_initialized || !tensor(i).IsInitialized()) {
        return Uninitialised(table, i, "");
      }
    }
    return absl::OkStatus();
  }

  tensorflow::Var* variable(int i) { return variables_[i].get(); }
  tensorflow::Tensor& tensor(int i) { return *variables_[i]->tensor(); }

  std::vector<VariableSpec> Specs() {
    std::vector<VariableSpec> specs;
    for (auto& v : variables_) specs.push_back({v->tensor()->dtype(), v->tensor()->shape()});
    return specs;
  }

  // Gives each variable a buffer that no earlier read shares. After a sparse update later reads
  // copy, so that the next update need not. The dtypes must have been checked.
  // copy(to, from, bytes) returns a status.
  template <class Copy>
  absl::Status PrepareToWrite(tensorflow::OpKernelContext* context, bool sparse, const Copy& copy) {
    for (auto& variable : variables_) {
      tensorflow::Tensor& shared = *variable->tensor();
      if (shared.NumElements() > 0 && !shared.RefCountIsOne()) {
        tensorflow::AllocatorAttributes attributes;
        attributes.set_gpu_compatible(true);
        attributes.set_nic_compatible(true);
        tensorflow::Tensor unshared;
        TF_RETURN_IF_ERROR(
            context->allocate_temp(shared.dtype(), shared.shape(), &unshared, attributes));
        TF_RETURN_IF_ERROR(copy(unshared.data(), shared.data(), unshared.TotalBytes()));
        shared = unshared;
      }
      if (sparse) variable->copy_on_read_mode.store(true);
    }
    return absl::OkStatus();
  }

 private:
  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables_;
  std::vector<tensorflow::mutex_lock> locks_;  // after variables_, so released before them
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_LOCKED_VARIABLES_H_
