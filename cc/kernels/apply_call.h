// What an apply op is asked to do, on any device.
#ifndef TF_SPARSE_CC_KERNELS_APPLY_CALL_H_
#define TF_SPARSE_CC_KERNELS_APPLY_CALL_H_

#include <vector>

#include "cc/core/step.h"
#include "cc/kernels/locked_variables.h"
#include "cc/kernels/tensors.h"

namespace tf_sparse {

// An apply op's checked inputs. It holds the variables' locks for as long as it lives. The scalars
// must be in host memory.
class ApplyCall {
 public:
  absl::Status Read(tensorflow::OpKernelContext* context, const ApplyInputs& inputs) {
    context_ = context;
    inputs_ = &inputs;
    TF_RETURN_IF_ERROR(variables.Lock(context, 1 + inputs.states, inputs.table));
    TF_RETURN_IF_ERROR(CheckApply(inputs, variables.Specs(), InputShapes(context)));
    for (int i = 0; i < inputs.scalars(); ++i) {
      scalars_.push_back(*Data<double>(context->input(inputs.first_scalar() + i)));
    }
    return absl::OkStatus();
  }

  AnyRule rule() const {
    return inputs_->rule.make(scalars_[0], scalars_.data() + ApplyInputs::kFixedScalars);
  }

  Prologue prologue() const {
    return Prologue::Make(scalars_[0], scalars_[1], scalars_[2], scalars_[3]);
  }

  // Valid for writing only if taken after variables.PrepareToWrite.
  TableView table() {
    const tensorflow::Tensor& weights = variables.tensor(0);
    TableView table;
    table.rows = weights.dims() == 0 ? 1 : weights.dim_size(0);
    table.width = weights.dims() == 0 ? 1 : RowWidth(weights);
    table.weights = weights.data();
    table.storage = *StorageOf(weights.dtype());
    for (int s = 0; s < inputs_->rule.slots; ++s) {
      table.slots[s] = Data<float>(variables.tensor(1 + s));
    }
    if (inputs_->rule.row_state != RowState::kNone) {
      table.row_states = variables.tensor(inputs_->states).data();
    }
    if (inputs_->rounds > 0) {
      const int64_t* const key = Data<int64_t>(context_->input(inputs_->rounding()));
      table.noise = RoundingNoise::Make(key[0], key[1], key[2], key[3]);
    }
    return table;
  }

  bool writes_nothing() {
    return variables.tensor(0).NumElements() == 0 ||
           (inputs_->sparse && context_->input(inputs_->slices.ids).NumElements() == 0);
  }

  LockedVariables variables;

 private:
  tensorflow::OpKernelContext* context_;
  const ApplyInputs* inputs_;
  std::vector<double> scalars_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_APPLY_CALL_H_
