// Reads and checks the inputs of TfSparsePackBags.
#ifndef TF_SPARSE_CC_KERNELS_FEATURES_INPUT_H_
#define TF_SPARSE_CC_KERNELS_FEATURES_INPUT_H_

#include <algorithm>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cc/cpu/pack_bags.h"
#include "cc/kernels/launch.h"
#include "external/farmhash_archive/src/farmhash.h"
#include "tensorflow/core/util/overflow.h"

namespace tf_sparse {

enum class Form { kDense, kRagged, kSparse };

// How many tensors say where the values of a tensor of this form lie.
inline int LayoutTensors(Form form) { return static_cast<int>(form); }

// What the attributes say of one feature.
struct FeatureSpec {
  std::string label;  // begins each message
  Form form;
  bool pooled, weighted;
  std::optional<int64_t> column;  // of the one matrix that holds all the features' ids
  Feature feature;                // without the data
};

class FeaturesInput {
 public:
  // The op's inputs must be as many as the specs call for.
  absl::Status Read(tensorflow::OpKernelContext* context, const std::vector<FeatureSpec>& specs,
                    int layout_inputs) {
    context_ = context;
    next_layout_ = specs[0].column ? 1 : specs.size();
    next_weights_ = next_layout_ + layout_inputs;
    int64_t ids = 0, bags = 0;
    for (const FeatureSpec& spec : specs) {
      const tensorflow::Tensor& values = context->input(spec.column ? 0 : features.size());
      if (!spec.feature.joins) first_dimension_ = shapes.size();
      absl::Status status = spec.column ? AddColumn(spec, values) : Add(spec, values);
      if (status.ok()) status = Join();
      if (status.ok()) {
        ids += spec.column ? values.dim_size(0) : values.NumElements();
        bags += features.back().AllBags();
        if (std::max(ids, bags) > kMaxIds) status = TooMany();
      }
      if (!status.ok()) return Refuse("", spec.label, status.message());
    }
    return absl::OkStatus();
  }

  std::vector<Feature> features;
  std::vector<int64_t> shapes;  // each output's but for the width, one after another

 private:
  static absl::Status TooMany() {
    return Refuse("", "a lookup may hold at most ", kMaxIds,
                  " ids, and as many bags. Use a smaller batch.");
  }

  // Gives a feature `count` of the tensor's ids: those from `first` on, `stride` apart.
  absl::Status SetIds(const tensorflow::Tensor& ids, int64_t first, int64_t count, int64_t stride,
                      Feature* feature) {
    if (ids.dtype() != tensorflow::DT_STRING) {
      WithIndices(ids, [&](const auto* data) { feature->ids = data + first; });
      feature->stride = stride;
      return absl::OkStatus();
    }
    if (!feature->keyed) return Refuse("", "only a dynamic table takes strings.");
    std::vector<int64_t>& keys = fingerprints_.emplace_back(count);
    for (int64_t i = 0; i < count; ++i) {
      const tensorflow::tstring& text = Data<tensorflow::tstring>(ids)[first + i * stride];
      if (text.empty() && feature->drops_zero) continue;
      keys[i] = util::Fingerprint64(text.data(), text.size()) % INT64_MAX;
    }
    feature->ids = keys.data();
    return absl::OkStatus();
  }

  absl::Status AddColumn(const FeatureSpec& spec, const tensorflow::Tensor& matrix) {
    if (spec.form != Form::kDense || spec.weighted) {
      return Refuse("", "a column of a matrix is dense, and has no weights.");
    }
    if (matrix.dims() != 2 || *spec.column < 0 || *spec.column >= matrix.dim_size(1)) {
      return Refuse("", "ids of shape ", matrix.shape().DebugString(), " have no column ",
                    *spec.column, ".");
    }
    Feature& feature = features.emplace_back(spec.feature);
    const int64_t count = matrix.dim_size(0);
    TF_RETURN_IF_ERROR(AddShape(&count, 1, &feature));
    return SetIds(matrix, count > 0 ? *spec.column : 0, count, matrix.dim_size(1), &feature);
  }

  // If the latest feature joins those before it, gives them one shape together.
  absl::Status Join() {
    const Feature& feature = features.back();
    joined_ = feature.joins ? joined_ + 1 : 1;
    if (!feature.joins) return absl::OkStatus();
    if (const int64_t before = (&feature - 1)->AllBags(); feature.AllBags() != before) {
      return Refuse("", "it has ", feature.AllBags(), " examples, but the features before it have ",
                    before, ".");
    }
    shapes.resize(first_dimension_);
    shapes.insert(shapes.end(), {feature.AllBags(), joined_});
    return absl::OkStatus();
  }

  absl::Status Add(const FeatureSpec& spec, const tensorflow::Tensor& ids) {
    Feature& feature = features.emplace_back(spec.feature);
    TF_RETURN_IF_ERROR(SetIds(ids, 0, ids.NumElements(), 1, &feature));
    const int layout = next_layout_, tensors = LayoutTensors(spec.form);
    next_layout_ += tensors * (1 + spec.weighted);
    if (spec.weighted) {
      const tensorflow::Tensor& weights = context_->input(next_weights_++);
      static const float kNoWeights[1] = {};  // an empty tensor's data is null
      feature.weights = weights.NumElements() > 0 ? Data<float>(weights) : kNoWeights;
      if (weights.shape() != ids.shape()) {
        return Refuse("", "the weights have shape ", weights.shape().DebugString(),
                      ", but the ids have shape ", ids.shape().DebugString(), ".");
      }
      for (int i = layout; i < layout + tensors; ++i) {
        const tensorflow::Tensor &of_ids = context_->input(i),
                                 &of_weights = context_->input(i + tensors);
        if (of_ids.shape() != of_weights.shape() ||
            of_ids.tensor_data() != of_weights.tensor_data()) {
          return Refuse("", "the weights have another shape than the ids: their bags differ.");
        }
      }
    }
    if (spec.form == Form::kDense) {
      const auto dims = ids.shape().dim_sizes();
      const bool has_bags = spec.pooled && dims.size() > 1;
      feature.length = has_bags ? dims.back() : 1;
      TF_RETURN_IF_ERROR(AddShape(dims.data(), dims.size() - has_bags, &feature));
      if (feature.length == 0) feature.unlisted_bags = std::exchange(feature.bags, 0);
      return absl::OkStatus();
    }
    if (ids.dims() != 1) return Refuse("", "the values of the ids must be a vector.");
    if (spec.form == Form::kSparse) {
      return AddSparse(context_->input(layout), context_->input(layout + 1), ids.dim_size(0),
                       &feature);
    }
    const tensorflow::Tensor& splits = context_->input(layout);
    const int64_t *const first = Data<int64_t>(splits), size = splits.NumElements();
    const int64_t count = ids.dim_size(0), bags = spec.pooled ? size - 1 : count;
    if (splits.dims() != 1 || size == 0 || first[0] != 0 || first[size - 1] != count ||
        !std::is_sorted(first, first + size)) {
      return Refuse("", "the row splits must ascend from 0 to the number of ids, ", count,
                    ", but are [", splits.SummarizeValue(20), "].");
    }
    if (spec.pooled) feature.splits = first;
    return AddShape(&bags, 1, &feature);
  }

  absl::Status AddShape(const int64_t* dims, int rank, Feature* feature) {
    feature->bags = 1;
    for (int i = 0; i < rank; ++i) {
      if (dims[i] < 0) return Refuse("", "the ids have the negative dimension ", dims[i], ".");
      feature->bags = tensorflow::MultiplyWithoutOverflow(feature->bags, dims[i]);
      if (feature->bags < 0 || feature->bags > kMaxIds) return TooMany();
    }
    shapes.insert(shapes.end(), dims, dims + rank);
    return absl::OkStatus();
  }

  absl::Status AddSparse(const tensorflow::Tensor& indices, const tensorflow::Tensor& shape,
                         int64_t count, Feature* feature) {
    const int64_t rank = shape.NumElements(), *const dims = Data<int64_t>(shape);
    if (rank == 0 || indices.dims() != 2 || indices.dim_size(0) != count ||
        indices.dim_size(1) != rank) {
      return Refuse("", "the sparse indices have shape ", indices.shape().DebugString(), " for ",
                    count, " ids of rank ", rank, ".");
    }
    const int outer = std::max<int64_t>(rank - 1, 1);
    TF_RETURN_IF_ERROR(AddShape(dims, outer, feature));
    auto& [splits, numbers] = listed_bags_.emplace_back();
    const int64_t* index = Data<int64_t>(indices);
    for (int64_t i = 0, previous = -1; i < count; ++i, index += rank) {
      int64_t bag = 0;
      bool inside = true;
      for (int d = 0; d < outer && inside; ++d) {
        inside = 0 <= index[d] && index[d] < dims[d];
        if (inside) bag = bag * dims[d] + index[d];
      }
      if (!inside || bag < previous) {
        return Refuse("", "the sparse indices must lie within the dense shape and be in order, ",
                      "but entry ", i, " is not. tf.sparse.reorder sorts them.");
      }
      if (std::exchange(previous, bag) == bag) continue;
      splits.push_back(i);
      numbers.push_back(bag);
    }
    splits.push_back(count);
    feature->splits = splits.data();
    feature->numbers = numbers.data();
    feature->unlisted_bags = feature->bags - numbers.size();
    feature->bags = numbers.size();
    return absl::OkStatus();
  }

  tensorflow::OpKernelContext* context_;
  int next_layout_, next_weights_;
  int64_t first_dimension_, joined_;  // of the latest output: its place in `shapes`, its features
  std::list<std::vector<int64_t>> fingerprints_;
  std::list<std::pair<std::vector<int64_t>, std::vector<int32_t>>> listed_bags_;  // of sparse ids
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_FEATURES_INPUT_H_
