// Kernels of TfSparseWatchTraffic and TfSparseReadTraffic, and what an update does for them.
#ifndef TF_SPARSE_CC_KERNELS_TRAFFIC_KERNELS_H_
#define TF_SPARSE_CC_KERNELS_TRAFFIC_KERNELS_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cc/cpu/row_traffic.h"
#include "cc/kernels/key_kernel.h"
#include "cc/kernels/locked_variables.h"
#include "cc/kernels/variable_registry.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"

namespace tf_sparse {

// Updates in this process are counted for as long as one of these lives. Counts by row begin with
// the first watch that wants them, and are freed with the last.
class Watch {
 public:
  explicit Watch(bool by_row) : by_row_(by_row) {
    const std::lock_guard lock(shared().mutex);
    ++shared().all, shared().by_row += by_row_;
  }

  ~Watch() {
    const std::lock_guard lock(shared().mutex);
    --shared().all, shared().by_row -= by_row_;
    if (shared().by_row == 0) shared().counts.clear();
  }

  static bool Any() { return shared().all > 0; }

  // Returns new counts for so many rows, or null if no watch wants any.
  static std::shared_ptr<RowCounts> NewCounts(int64_t rows) {
    const std::lock_guard lock(shared().mutex);
    if (shared().by_row == 0) return nullptr;
    return shared().counts.emplace_back(std::make_shared<RowCounts>(rows));
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::atomic<int> all{0};
    int by_row = 0;
    std::vector<std::shared_ptr<RowCounts>> counts;
  };

  static Shared& shared() {
    static auto* const state = new Shared;
    return *state;
  }

  const bool by_row_;
};

// Counts an update of a locked variable. `bounds` has the first row and the end of each table.
inline void CountTraffic(tensorflow::Var* variable, int64_t rows,
                         const std::vector<int64_t>& bounds, const SortedIds* ids) {
  if (!Watch::Any() || bounds.empty() || rows > kMaxIds) return;
  auto& registry = VariableRegistry<RowTraffic>::Get();
  std::shared_ptr<RowTraffic> traffic = registry.Find(variable);
  if (!traffic) registry.Add(variable, traffic = std::make_shared<RowTraffic>());
  std::shared_ptr<RowCounts> counts = traffic->by_row.lock();
  if (!counts) traffic->by_row = counts = Watch::NewCounts(rows);
  for (size_t i = 0; i + 1 < bounds.size(); i += 2) {
    const int64_t first = bounds[i], end = bounds[i + 1];
    if (0 <= first && first < end && end <= rows) traffic->Add(first, end, ids, counts.get());
  }
}

// What a variant tensor needs of its value. A watch means nothing in another process.
struct WatchInTensor {
  std::string TypeName() const { return "tf_sparse::Watch"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(const tensorflow::VariantTensorData&) { return false; }

  std::shared_ptr<Watch> watch;
};

inline absl::Status WatchTraffic(tensorflow::OpKernelContext* context) {
  bool by_row;
  TF_RETURN_IF_ERROR(ReadScalar(context, 0, &by_row));
  tensorflow::Tensor* output;
  TF_RETURN_IF_ERROR(context->allocate_output(0, {}, &output));
  output->scalar<tensorflow::Variant>()() = WatchInTensor{std::make_shared<Watch>(by_row)};
  return absl::OkStatus();
}

inline absl::Status ReadTraffic(tensorflow::OpKernelContext* context) {
  int64_t first, count;
  TF_RETURN_IF_ERROR(ReadScalar(context, 1, &first));
  TF_RETURN_IF_ERROR(ReadScalar(context, 2, &count));
  LockedVariables variables;
  TF_RETURN_IF_ERROR(variables.Lock(context, 1, ""));
  const int64_t rows = variables.tensor(0).dims() > 0 ? variables.tensor(0).dim_size(0) : 0;
  if (!Within(first, 0, rows) || !Within(count, 0, rows - first)) {
    return Refuse("", "the variable does not have ", count, " rows from ", first, " on.");
  }
  std::shared_ptr<RowTraffic> traffic =
      VariableRegistry<RowTraffic>::Get().Find(variables.variable(0));
  if (!traffic) traffic = std::make_shared<RowTraffic>();
  const auto [updates, distinct] = traffic->OfTable(first);
  TF_RETURN_IF_ERROR(SetOutput<int64_t>(context, 0, {updates, distinct}));
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 1, {count}));
  int64_t* const by_row = Output<int64_t>(context, 1);
  const std::shared_ptr<RowCounts> counts = traffic->by_row.lock();
  for (int64_t i = 0; i < count; ++i) {
    by_row[i] = counts && first + i < counts->rows ? counts->values[first + i] : 0;
  }
  return absl::OkStatus();
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_TRAFFIC_KERNELS_H_
