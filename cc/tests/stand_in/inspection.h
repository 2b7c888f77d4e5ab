// What a kernel would get wrong or cost on a card, judged from its inputs just before it runs.
#ifndef TF_SPARSE_CC_TESTS_STAND_IN_INSPECTION_H_
#define TF_SPARSE_CC_TESTS_STAND_IN_INSPECTION_H_

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cc/tests/stand_in/accounts.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/util/determinism.h"

namespace tf_sparse::stand_in {

inline void Fault(const tensorflow::OpKernel& kernel, const std::string& what) {
  Counters::Get().Add(absl::StrCat("fault: ", kernel.type_string(), " ", what));
}

// The variable behind an input, or null.
inline tensorflow::core::RefCountPtr<tensorflow::Var> VariableAt(
    tensorflow::OpKernelContext* context, int input) {
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  const tensorflow::Tensor& given = context->input(input);
  if (given.dtype() == tensorflow::DT_RESOURCE && given.NumElements() == 1) {
    LookupResource(context, given.flat<tensorflow::ResourceHandle>()(0), &variable).IgnoreError();
  }
  return variable;
}

inline void InspectMemory(int device, const tensorflow::OpKernel& kernel,
                          tensorflow::OpKernelContext* context) {
  for (int i = 0; i < context->num_inputs(); ++i) {
    const auto variable = VariableAt(context, i);
    const tensorflow::Tensor& tensor = variable ? *variable->tensor() : context->input(i);
    if (!tensorflow::DataTypeCanUseMemcpy(tensor.dtype()) || tensor.NumElements() == 0) continue;
    const bool on_device = variable || kernel.input_memory_types()[i] == tensorflow::DEVICE_MEMORY;
    if (Memory::DeviceOf(tensor.data()) != (on_device ? device : -1)) {
      Fault(kernel, absl::StrCat("has input ", i, " in the wrong memory"));
    }
  }
}

// The CPU's kernels, which do the work here, have none of these traits of the GPU's.
inline void InspectStockOp(const tensorflow::OpKernel& kernel,
                           tensorflow::OpKernelContext* context) {
  const std::string& op = kernel.type_string();
  const bool scatters = absl::StartsWith(op, "ResourceScatter");
  // See scatter_functor_gpu.cu.h and gather_functor_gpu.cu.h. It is a fault at any size here.
  if ((scatters || op == "ResourceGather") && context->input(1).NumElements() > 0) {
    const bool scalar = scatters && context->input(2).dims() == 0;
    if (scalar || context->input(1).dtype() == tensorflow::DT_INT32) {
      Fault(kernel, "would overflow in a variable of more than 2^31 elements");
    }
  }
  // See DoScatterOnCpu in resource_variable_ops.cc.
  if (const auto variable = scatters ? VariableAt(context, 0) : nullptr) {
    const tensorflow::Tensor& whole = *variable->tensor();
    if (tensorflow::DataTypeIsInteger(whole.dtype()) || tensorflow::OpDeterminismRequired()) {
      for (const char* way : {"to host", "to device"}) {
        Counters::Get().Copied(way, whole.TotalBytes(), op);
      }
    }
  }
  // The host must learn the size of their results.
  if (op == "Where" || op == "DynamicPartition" || absl::StartsWith(op, "Unique")) {
    Counters::Get().Copied("to host", sizeof(int64_t), op);
  }
}

}  // namespace tf_sparse::stand_in

#endif  // TF_SPARSE_CC_TESTS_STAND_IN_INSPECTION_H_
