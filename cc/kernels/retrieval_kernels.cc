// Kernels that search a table, draw from it, and keep its strings. ops/retrieval_ops.cc describes
// each op.

#include <optional>
#include <string>
#include <vector>

#include "cc/cpu/drawn_runs.h"
#include "cc/cpu/search.h"
#include "cc/kernels/table_call.h"
#include "cc/kernels/table_input.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::tstring;

absl::Status AllocateMatrix(OpKernelContext* context, int output, int64_t rows, int64_t columns) {
  tensorflow::TensorShape shape({rows});
  TF_RETURN_IF_ERROR(shape.AddDimWithStatus(columns));
  if (shape.num_elements() > kMaxIds) return Refuse("", "the result would be too large.");
  return AllocateKeptOutput(context, output, shape);
}

absl::Status FindNearest(OpKernelContext* context, const SearchedRows& rows,
                         const Queries& queries) {
  int64_t k;
  TF_RETURN_IF_ERROR(ReadScalar(context, 3, &k));
  if (!Within(k, 0, kMaxIds)) return Refuse("", "`k` is out of range.");
  for (int i : {0, 1}) TF_RETURN_IF_ERROR(AllocateMatrix(context, i, queries.count, k));
  IntraOpTeam team(context);
  Nearest(rows, queries, k, Output<int64_t>(context, 0), Output<float>(context, 1), team);
  return absl::OkStatus();
}

absl::Status CompareLabels(OpKernelContext* context, const SearchedRows& rows,
                           const Queries& queries) {
  TF_RETURN_IF_ERROR(Expect(context, 3, Shape({queries.count})));
  TF_RETURN_IF_ERROR(Expect(context, 4, Shape({queries.count, rows.width})));
  TF_RETURN_IF_ERROR(AllocateMatrix(context, 0, queries.count, sizeof(Standing) / sizeof(int64_t)));
  IntraOpTeam team(context);
  Compare(rows, queries, Data<int64_t>(context->input(3)), Data<float>(context->input(4)),
          Output<Standing>(context, 0), team);
  return absl::OkStatus();
}

// Gives kRun the rows and the queries. It holds a reader's lock meanwhile, so no row changes.
template <absl::Status (*kRun)(OpKernelContext*, const SearchedRows&, const Queries&)>
class SearchKernel : public GuardedKernel {
 public:
  explicit SearchKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    std::string metric;
    OP_REQUIRES_OK(context, context->GetAttr("metric", &metric));
    metric_ = metric == "dot"  ? Metric::kDot
              : metric == "l2" ? Metric::kSquaredL2
                               : Metric::kCosine;
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
    OP_REQUIRES_OK(context, context->GetAttr("run", &run_));
    const bool valid = run_.size() == 4 && Within(run_[0], 0, kMaxIds) &&
                       Within(run_[1], 0, kMaxIds) && Within(run_[2], 0, INT64_MAX / 2) &&
                       Within(run_[3], 1, kMaxIds);
    OP_REQUIRES(context, valid || run_.empty(), Refuse("", "the `run` is out of range."));
  }

  absl::Status Run(OpKernelContext* context) const override {
    return run_.empty() ? SearchKeys(context) : SearchRun(context);
  }

 private:
  absl::Status SearchKeys(OpKernelContext* context) const {
    TableCall call{context, table_};
    TF_RETURN_IF_ERROR(call.Lock(false));
    const KeyTable& table = call.table();
    const ShardArrays& arrays = call.shard.arrays;
    return Search(context, {arrays.weights.Row(table.rules.first_row), arrays.storage,
                            call.shard.weights().dim_size(1), table.held.end(), &table.held});
  }

  absl::Status SearchRun(OpKernelContext* context) const {
    TableInput table;
    TF_RETURN_IF_ERROR(table.Read(context, 1));
    if (run_[0] + run_[1] > table.rows()) return Refuse("", "the `run` is not in the variable.");
    const char* const first = static_cast<const char*>(table.parts[0].data) +
                              run_[0] * table.width * ElementBytes(table.storage);
    return Search(context, {first, table.storage, table.width, run_[1], nullptr, run_[2], run_[3]});
  }

  absl::Status Search(OpKernelContext* context, const SearchedRows& rows) const {
    if (rows.width == 0) return Refuse("", "the rows have no width.");
    TF_RETURN_IF_ERROR(Expect(context, 1, Shape({-1, rows.width})));
    TF_RETURN_IF_ERROR(Expect(context, 2, Shape({-1, 2})));
    const Tensor &vectors = context->input(1), &excluded = context->input(2);
    const Queries queries{Data<float>(vectors), vectors.dim_size(0), metric_,
                          Data<int64_t>(excluded), excluded.dim_size(0)};
    for (int64_t i = 0; i < queries.excluded_count; ++i) {
      if (!Within(queries.excluded[2 * i], 0, queries.count - 1)) {
        return Refuse("", "an id is excluded for a query that is not there.");
      }
    }
    return kRun(context, rows, queries);
  }

  Metric metric_;
  int64_t table_;
  std::vector<int64_t> run_;
};

absl::Status DrawKeys(TableCall& call) {
  OpKernelContext* const context = call.context;
  double power;
  TF_RETURN_IF_ERROR(Expect(context, 1, Shape({-1})));
  TF_RETURN_IF_ERROR(ReadScalar(context, 2, &power));
  if (!(power >= 0 && power <= 32)) return Refuse("", "the power is out of range.");
  const Tensor& uniforms = context->input(1);
  for (int i : {0, 1}) TF_RETURN_IF_ERROR(AllocateKeptOutput(context, i, uniforms.shape()));
  const KeySet& held = call.table().held;
  const double total =
      held.sampler().Draw(held, power, Data<double>(uniforms), uniforms.NumElements(),
                          Output<int64_t>(context, 0), Output<double>(context, 1));
  context->set_output(2, Tensor(total));
  return absl::OkStatus();
}

DrawnRuns& RunsOfProcess() {
  static auto* const runs = new DrawnRuns;
  return *runs;
}

template <bool kNotes>
class DrawnRunsKernel : public GuardedKernel {
 public:
  explicit DrawnRunsKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("stack", &stack_));
  }

  absl::Status Run(OpKernelContext* context) const override {
    Keys ids;
    TF_RETURN_IF_ERROR(ReadKeys(context->input(0), -1, &ids));
    if (kNotes) {
      RunsOfProcess().Note(stack_, ids);
      context->set_output(0, context->input(0));
    } else {
      TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 0, {ids.count}));
      RunsOfProcess().Take(stack_, ids, Output<int64_t>(context, 0));
    }
    return absl::OkStatus();
  }

 private:
  int64_t stack_;
};

// Writes the place of each key in input 1, or -1, in a table that keeps strings.
absl::Status FindPlaces(TableCall& call, std::vector<int64_t>* places) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(call.context->input(1), 1, &keys));
  const KeySet& held = call.table().held;
  if (!held.strings) return Refuse("", "the table keeps no strings.");
  for (int64_t i = 0; i < keys.count; ++i) {
    places->push_back(held.Find(keys.Key(i), HashOf(keys.Key(i))));
  }
  return absl::OkStatus();
}

absl::Status OfferStrings(TableCall& call) {
  std::vector<int64_t> places;
  TF_RETURN_IF_ERROR(FindPlaces(call, &places));
  const Tensor &keys = call.context->input(1), &texts = call.context->input(2);
  TF_RETURN_IF_ERROR(Expect(call.context, 2, keys.shape()));
  KeyStrings& strings = *call.table().held.strings;
  for (size_t i = 0; i < places.size(); ++i) {
    const tstring& text = Data<tstring>(texts)[i];
    if (places[i] >= 0) {
      strings.SetIfUnknown(places[i], {text.data(), text.size()});
    } else if (!call.flag) {
      strings.Offer(Data<int64_t>(keys)[i], {text.data(), text.size()});
    }
  }
  call.context->set_output(0, Tensor(true));
  return absl::OkStatus();
}

absl::Status ReadStrings(TableCall& call) {
  std::vector<int64_t> places;
  TF_RETURN_IF_ERROR(FindPlaces(call, &places));
  Tensor* texts;
  TF_RETURN_IF_ERROR(call.context->allocate_output(0, call.context->input(1).shape(), &texts));
  const KeyStrings& strings = *call.table().held.strings;
  const int64_t* const keys = Data<int64_t>(call.context->input(1));
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] < 0 && call.flag) continue;
    const std::string_view text = places[i] < 0 ? strings.OnOffer(keys[i]) : strings.At(places[i]);
    if (!text.empty()) Data<tstring>(*texts)[i].assign(text.data(), text.size());
  }
  return absl::OkStatus();
}

TF_SPARSE_KERNEL("TfSparseNearest", SearchKernel<FindNearest>);
TF_SPARSE_KERNEL("TfSparseCompare", SearchKernel<CompareLabels>);
TF_SPARSE_INDEX_KERNEL("TfSparseDrawKeys",
                       HostMemory("uniforms")
                           .HostMemory("power")
                           .HostMemory("keys")
                           .HostMemory("weights")
                           .HostMemory("total"),
                       TableKernel<DrawKeys, false>);
TF_SPARSE_KERNEL("TfSparseNoteDrawn", DrawnRunsKernel<true>);
TF_SPARSE_KERNEL("TfSparseOccurrences", DrawnRunsKernel<false>);
TF_SPARSE_INDEX_KERNEL("TfSparseOfferStrings",
                       HostMemory("keys").HostMemory("strings").HostMemory("done"),
                       TableKernel<OfferStrings, true>);
TF_SPARSE_INDEX_KERNEL("TfSparseReadStrings", HostMemory("keys").HostMemory("strings"),
                       TableKernel<ReadStrings, false>);

}  // namespace
}  // namespace tf_sparse
