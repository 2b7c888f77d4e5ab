#include "cc/cpu/pack_bags.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace tf_sparse {
namespace {

constexpr int64_t kTaskIds = 1 << 14;

bool Inside(const Feature& feature, int64_t id) {
  return feature.keyed || static_cast<uint64_t>(id) < static_cast<uint64_t>(feature.rows);
}

bool Drops(const Feature& feature) { return feature.drops_zero || feature.drops_outside; }

bool Kept(const Feature& feature, int64_t id) {
  return !((feature.drops_zero & (id == 0)) | (feature.drops_outside & !Inside(feature, id)));
}

// Divides a bag's weights, in place.
void Normalize(Combiner combiner, float* weights, int64_t count) {
  if (combiner == Combiner::kSum) return;
  double total = 0;  // in which no float's square overflows or vanishes
  for (int64_t i = 0; i < count; ++i) {
    total +=
        combiner == Combiner::kMean ? weights[i] : static_cast<double>(weights[i]) * weights[i];
  }
  const double divisor = combiner == Combiner::kMean ? total : std::sqrt(total);
  const double factor = divisor == 0 ? 0 : 1 / divisor;
  for (int64_t i = 0; i < count; ++i) weights[i] *= factor;
}

// Gives each id of the bags [begin, end) its bag's number.
void NumberBags(const Feature& feature, int64_t begin, int64_t end, int64_t first_bag,
                int32_t* bags) {
  if (!feature.splits && feature.length == 1)
    return std::iota(bags, bags + (end - begin), first_bag + begin);
  // Whole strides, which the next bag overwrites: a loop of a bag's own length is mispredicted.
  constexpr int64_t kStride = 32;
  const int64_t from = feature.BagStart(begin), size = feature.BagStart(end) - from;
  for (int64_t bag = begin; bag < end; ++bag) {
    const int32_t number = first_bag + feature.BagNumber(bag);
    int64_t at = feature.BagStart(bag) - from;
    const int64_t stop = feature.BagStart(bag + 1) - from;
    for (; at < stop && at + kStride <= size; at += kStride)
      std::fill_n(bags + at, kStride, number);
    for (; at < stop; ++at) bags[at] = number;
  }
}

// Packs one task's bags into its part of the outputs. Returns the first bad id's position, or -1.
template <class Index>
int64_t Pack(const Feature feature, const Index* ids, int64_t begin, int64_t end, int64_t first_bag,
             int64_t* rows, int32_t* bags, float* scales) {
  const int64_t from = feature.BagStart(begin), to = feature.BagStart(end);
  if (!feature.drops_outside) {
    int64_t outside = 0;
    for (int64_t i = from; i < to; ++i) outside += !Inside(feature, ids[i]);
    if (outside > 0) {
      return std::find_if(ids + from, ids + to, [&](Index id) { return !Inside(feature, id); }) -
             ids;
    }
  }
  const bool drops = Drops(feature);
  if (!drops) {
    for (int64_t i = from; i < to; ++i) rows[i - from] = ids[i] + feature.first_row;
  }
  if (!drops && !scales) {
    NumberBags(feature, begin, end, first_bag, bags);
    return -1;
  }
  for (int64_t bag = begin, out = 0; bag < end; ++bag) {
    const int64_t start = feature.BagStart(bag), stop = feature.BagStart(bag + 1), first = out;
    if (drops) {
      for (int64_t i = start; i < stop; ++i) {
        if (!Kept(feature, ids[i])) continue;
        if (feature.weights) scales[out] = feature.weights[i];
        rows[out++] = ids[i] + feature.first_row;
      }
    } else {
      if (feature.weights) std::copy(feature.weights + start, feature.weights + stop, scales + out);
      out += stop - start;
    }
    std::fill(bags + first, bags + out, first_bag + feature.BagNumber(bag));
    if (feature.weights) {
      Normalize(feature.combiner, scales + first, out - first);
    } else if (scales && out > first) {
      const double count = feature.combiner == Combiner::kSum ? 1 : out - first;
      const float scale = 1 / (feature.combiner == Combiner::kSqrtn ? std::sqrt(count) : count);
      std::fill(scales + first, scales + out, scale);
    }
  }
  return -1;
}

// Where a task that starts at `bag` ends.
int64_t EndOfTask(const Feature& feature, int64_t bag) {
  int64_t end = bag + kTaskIds / std::max<int64_t>(feature.length, 1);
  if (const int64_t* splits = feature.splits) {
    end = std::lower_bound(splits + bag, splits + feature.bags, splits[bag] + kTaskIds) - splits;
  }
  return std::clamp(end, bag + 1, feature.bags);
}

}  // namespace

BagPacker::BagPacker(const std::vector<Feature>& features, Team& team) : features_(features) {
  std::vector<Task*> uncounted;
  int64_t first_bag = 0;
  for (const Feature& feature : features) {
    scaled_ |= feature.weights || feature.combiner != Combiner::kSum;
    for (int64_t begin = 0, end; begin < feature.bags; begin = end) {
      end = EndOfTask(feature, begin);
      const int64_t count = feature.BagStart(end) - feature.BagStart(begin);
      tasks_.push_back({&feature - features.data(), begin, end, first_bag, count});
    }
    first_bag += feature.bags + feature.unlisted_bags;
  }
  // Until the last loop, `first_output` is how many ids the task keeps.
  for (Task& task : tasks_) {
    if (Drops(features[task.feature])) uncounted.push_back(&task);
  }
  team.ForEach(uncounted.size(), [&](int64_t index) {
    Task& task = *uncounted[index];
    const Feature feature = features[task.feature];
    const auto count = [&](const auto* ids) {
      return std::count_if(ids + feature.BagStart(task.begin), ids + feature.BagStart(task.end),
                           [&](int64_t id) { return Kept(feature, id); });
    };
    task.first_output = std::visit(count, feature.ids);
  });
  for (Task& task : tasks_) kept_ += std::exchange(task.first_output, kept_);
}

void BagPacker::AddTables(const std::vector<int64_t>& tables, int64_t* rows) const {
  int64_t i = kept_ - 1;
  for (auto task = tasks_.rbegin(); task != tasks_.rend(); ++task) {
    for (; i >= task->first_output; --i) {
      rows[2 * i] = rows[i];
      rows[2 * i + 1] = tables[task->feature];
    }
  }
}

std::optional<BadId> BagPacker::Write(int64_t* rows, int32_t* bags, float* scales,
                                      Team& team) const {
  std::vector<std::optional<BadId>> bad(tasks_.size());
  const auto run = [&](int64_t index) {
    const Task task = tasks_[index];
    const Feature& feature = features_[task.feature];
    const auto pack = [&](const auto* ids) {
      RunOn(team.isa(), [&](auto) {
        const int64_t at = task.first_output;
        const int64_t position = Pack(feature, ids, task.begin, task.end, task.first_bag, rows + at,
                                      bags + at, scaled_ ? scales + at : nullptr);
        if (position >= 0) bad[index] = BadId{task.feature, position, ids[position]};
      });
    };
    std::visit(pack, feature.ids);
  };
  team.ForEachIf(kept_ > 2 * kTaskIds, tasks_.size(), run);
  const auto first = std::find_if(bad.begin(), bad.end(), [](auto& id) { return id.has_value(); });
  return first == bad.end() ? std::nullopt : *first;
}

}  // namespace tf_sparse
