// Reads and starts the rows of a dynamic shard where they lie: on the host, or on a GPU.
//
// The index is always on the host. A GPU is sent row numbers and hashes, and does its work later.
// But that work is enqueued under the shard's lock, on the one stream, so it keeps the lock's
// order.
#ifndef TF_SPARSE_CC_KERNELS_SHARD_ROWS_H_
#define TF_SPARSE_CC_KERNELS_SHARD_ROWS_H_

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "cc/cpu/key_index.h"
#include "cc/kernels/gpu_work.h"
#include "cc/kernels/launch.h"

namespace tf_sparse {

class ShardRows {
 public:
  ShardRows(tensorflow::OpKernelContext* context, const KeyIndex& index, const ShardArrays& arrays)
      : context_(context), index_(index), arrays_(arrays) {}
  virtual ~ShardRows() = default;

  // For LockedVariables::PrepareToWrite.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;

  // Allocates an output beside the rows.
  virtual absl::Status Allocate(int output, const tensorflow::TensorShape& shape) = 0;

  // As KeyIndex::Read.
  virtual absl::Status Read(Keys keys, bool training, bool marks, void* found) = 0;

  // Calls change(starter), which may admit up to `most` keys, and gives those their rows and state.
  // If memory runs out it does so before that call, or a key would be left with another's row.
  virtual absl::Status Admit(int64_t most, const std::function<void(const Starter&)>& change) = 0;

  // Starts the state afresh in every row that the table has used.
  virtual absl::Status Refresh(const KeyTable& table, const StateArray& state) = 0;

 protected:
  tensorflow::OpKernelContext* const context_;
  const KeyIndex& index_;
  const ShardArrays& arrays_;
};

class RowsOnHost : public ShardRows {
 public:
  using ShardRows::ShardRows;

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Allocate(int output, const tensorflow::TensorShape& shape) override {
    return AllocateKeptOutput(context_, output, shape);
  }

  absl::Status Read(Keys keys, bool training, bool marks, void* found) override {
    IntraOpTeam team(context_);
    index_.Read(keys, arrays_, training, marks, found, team);
    return absl::OkStatus();
  }

  absl::Status Admit(int64_t, const std::function<void(const Starter&)>& change) override {
    change([&](int64_t table, const std::vector<int64_t>& places, Team& team) {
      index_.Start(table, places, arrays_, team);
    });
    return absl::OkStatus();
  }

  absl::Status Refresh(const KeyTable& table, const StateArray& state) override {
    for (int64_t place = 0; place < table.held.end(); ++place) {
      char* const row = state.rows.Row(table.rules.first_row + place);
      std::copy(state.fresh_row.begin(), state.fresh_row.end(), row);
    }
    return absl::OkStatus();
  }
};

class RowsOnGpu : public ShardRows {
 public:
  using ShardRows::ShardRows;

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    work_->Copy(to, from, bytes);
    return work_->status();
  }

  absl::Status Allocate(int output, const tensorflow::TensorShape& shape) override {
    tensorflow::Tensor* allocated;
    return context_->allocate_output(output, shape, &allocated);
  }

  absl::Status Read(Keys keys, bool training, bool marks, void* found) override {
    const Buffer<int64_t> held = MakeBuffer<int64_t>(keys.count);
    IntraOpTeam team(context_);
    index_.Find(keys, held.get(), team);
    const GpuWork::Staging staged = work_->Stage(keys.count * sizeof(int32_t));
    TF_RETURN_IF_ERROR(work_->status());
    int32_t* const rows = reinterpret_cast<int32_t*>(staged.on_host);
    for (int64_t i = 0; i < keys.count; ++i) {
      const bool is_trained = training && index_.tables[keys.Table(i)].rules.trains_newcomers();
      rows[i] = held[i] >= 0 ? held[i] : is_trained ? RowRead::kNew : RowRead::kZeros;
    }
    work_->Copy(staged.on_gpu, rows, keys.count * sizeof(int32_t));
    work_->Enqueue(RowRead{arrays_.weights.data, width(), arrays_.storage,
                           reinterpret_cast<int32_t*>(staged.on_gpu), keys.count, marks, found});
    const int64_t new_keys = std::count(rows, rows + keys.count, RowRead::kNew);
    return Start(found, width() + marks, {}, new_keys, [&](NewRow* next) {
      for (int64_t i = 0; i < keys.count; ++i) {
        if (rows[i] == RowRead::kNew) *next++ = NewRowOf(keys.Table(i), keys.Key(i), i);
      }
      return next;
    });
  }

  absl::Status Admit(int64_t most, const std::function<void(const Starter&)>& change) override {
    return Start(arrays_.weights.data, width(), arrays_.states, most, [&](NewRow* next) {
      change([&](int64_t number, const std::vector<int64_t>& places, Team&) {
        const KeyTable& table = index_.tables[number];
        for (int64_t place : places) {
          *next++ = NewRowOf(number, table.held[place].key, table.rules.first_row + place);
        }
      });
      return next;
    });
  }

  absl::Status Refresh(const KeyTable& table, const StateArray& state) override {
    work_->Enqueue(StateRefresh{FreshStateOf(state), table.rules.first_row, table.held.end()});
    return work_->status();
  }

 private:
  // Appends values to staged memory, and returns where they will be on the GPU.
  struct Packer {
    template <class T>
    const T* Add(const T* values, size_t count) {
      std::copy_n(values, count, reinterpret_cast<T*>(staged.on_host + bytes));
      return Added<T>(count);
    }
    template <class T>
    const T* Added(size_t count) {
      return reinterpret_cast<T*>(staged.on_gpu + std::exchange(bytes, bytes + Size<T>(count)));
    }
    template <class T>
    static size_t Size(size_t count) {
      return (count * sizeof(T) + 15) / 16 * 16;
    }

    GpuWork::Staging staged;
    size_t bytes = 0;
  };

  // Calls list(first), which writes at most so many new rows and returns their end. Then it starts
  // those in the array, with one copy and one launch.
  template <class List>
  absl::Status Start(void* array, int64_t pitch, const std::vector<StateArray>& states,
                     int64_t most, const List& list) {
    if (most == 0) return list(nullptr), work_->status();
    std::vector<FreshState> fresh;
    for (const StateArray& state : states) fresh.push_back(FreshStateOf(state));
    std::vector<Initializer> initializers;
    size_t knots = 0;
    for (const KeyTable& table : index_.tables) {
      initializers.push_back(table.rules.initializer);
      if (initializers.back().is_normal()) knots = kKnots;
    }
    Packer packer{work_->Stage(Packer::Size<Initializer>(initializers.size()) +
                               Packer::Size<float>(knots) + Packer::Size<FreshState>(fresh.size()) +
                               Packer::Size<NewRow>(most))};
    TF_RETURN_IF_ERROR(work_->status());
    RowStart start{array, width(), pitch, arrays_.storage};
    start.initializers = packer.Add(initializers.data(), initializers.size());
    start.knots = knots ? packer.Add(NormalKnots(), knots) : nullptr;
    start.states = packer.Add(fresh.data(), start.state_count = fresh.size());
    NewRow* const first = reinterpret_cast<NewRow*>(packer.staged.on_host + packer.bytes);
    start.count = list(first) - first;
    if (start.count == 0) return absl::OkStatus();
    start.rows = packer.Added<NewRow>(start.count);
    work_->Copy(packer.staged.on_gpu, packer.staged.on_host, packer.bytes);
    work_->Enqueue(start);
    return work_->status();
  }

  int64_t width() const { return arrays_.weights.row_bytes / ElementBytes(arrays_.storage); }

  NewRow NewRowOf(int64_t table, int64_t key, int64_t row) const {
    return {InitialHash(index_.tables[table].ledger.seed, key), static_cast<int32_t>(row),
            static_cast<int32_t>(table)};
  }

  static FreshState FreshStateOf(const StateArray& state) {
    FreshState fresh{static_cast<uint32_t*>(state.rows.data), state.rows.row_bytes / 4, 0};
    if (fresh.row_words > 0) std::memcpy(&fresh.word, state.fresh_row.data(), sizeof(fresh.word));
    return fresh;
  }

  const std::unique_ptr<GpuWork> work_ = GpuWork::make(context_);
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_SHARD_ROWS_H_
