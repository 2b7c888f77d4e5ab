// Reads the ids and the gradient of an op that merges rows.
#ifndef TF_SPARSE_CC_KERNELS_GRADIENT_INPUT_H_
#define TF_SPARSE_CC_KERNELS_GRADIENT_INPUT_H_

#include <optional>
#include <string>

#include "cc/cpu/gradient_reader.h"
#include "cc/cpu/pool.h"
#include "cc/kernels/launch.h"
#include "cc/ops/shapes.h"

namespace tf_sparse {

struct GradientInput {
  // Checks every value and sorts the ids, which must be below `rows` unless that is negative.
  // The shapes must have passed CheckSlices.
  absl::Status Read(tensorflow::OpKernelContext* context, const std::string& table,
                    const SliceInputs& inputs, int64_t rows, Team& team) {
    const tensorflow::Tensor& id_tensor = context->input(inputs.ids);
    const int64_t count = id_tensor.NumElements();
    gradient.emplace(GradientMatrices(context, inputs), nullptr, nullptr);
    if (inputs.picked) {
      gradient->picks = Data<int32_t>(context->input(inputs.picks()));
      gradient->scales = OptionalScales(context->input(inputs.scales()));
      if (!AllBelow(gradient->picks, count, gradient->rows.rows(), team)) {
        return BadPick(table, gradient->rows.rows());
      }
    }
    return WithIndices(id_tensor, [&](const auto* data) {
      const int64_t bad = gradient->Sort(data, count, MaxId(rows), team, &ids);
      if (bad < 0) return absl::OkStatus();
      return Refuse(table, BadIdText(data[bad], bad, rows));
    });
  }

  SortedIds ids;
  std::optional<Gradient> gradient;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_GRADIENT_INPUT_H_
