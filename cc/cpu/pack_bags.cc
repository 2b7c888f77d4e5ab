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

// A task's part of the outputs.
struct Outputs {
  Outputs From(int64_t at) const { return {rows + at, bags + at, scales ? scales + at : nullptr}; }

  int64_t* rows;
  int32_t* bags;
  float* scales;
};

// A run of one feature's listed bags.
struct BagRange {
  int64_t begin, end;
};

BagRange BagsOf(const PackTask& task, const Feature& feature) {
  if (task.features == 1) return {task.begin, task.end};
  const auto first_from = [&](int64_t example) -> int64_t {
    if (!feature.numbers) return std::min(example, feature.bags);
    return std::lower_bound(feature.numbers, feature.numbers + feature.bags, example) -
           feature.numbers;
  };
  return {first_from(task.begin), first_from(task.end)};
}

// Calls body(id), where id(i) is the feature's ith.
template <class Body>
auto WithIds(const Feature& feature, const Body& body) {
  const auto of = [&](const auto* ids) {
    return body([ids, stride = feature.stride](int64_t i) -> int64_t { return ids[i * stride]; });
  };
  const auto* const wide = std::get_if<const int64_t*>(&feature.ids);
  return wide ? of(*wide) : of(*std::get_if<const int32_t*>(&feature.ids));
}

int64_t CountKept(const Feature feature, BagRange bags) {
  const int64_t from = feature.BagStart(bags.begin), to = feature.BagStart(bags.end);
  if (!Drops(feature)) return to - from;
  return WithIds(feature, [&](auto id) {
    int64_t kept = 0;
    for (int64_t i = from; i < to; ++i) kept += Kept(feature, id(i));
    return kept;
  });
}

// Returns the first id of these bags that is refused. `index` is the feature's.
std::optional<BadId> FindBadId(const Feature feature, int64_t index, BagRange bags) {
  if (feature.drops_outside || feature.keyed) return std::nullopt;
  return WithIds(feature, [&](auto id) -> std::optional<BadId> {
    int64_t from = feature.BagStart(bags.begin), outside = 0;
    for (int64_t i = from, to = feature.BagStart(bags.end); i < to; ++i) {
      outside += !Inside(feature, id(i));
    }
    if (outside == 0) return std::nullopt;
    while (Inside(feature, id(from))) ++from;
    return BadId{index, from, id(from)};
  });
}

// Writes the ids that one bag keeps, and returns how many those are.
template <class Id>
int64_t PackBag(const Feature& feature, Id id, int64_t bag, int32_t number, Outputs out) {
  const int64_t start = feature.BagStart(bag), stop = feature.BagStart(bag + 1);
  const int64_t first_row = feature.first_row;
  int64_t kept = 0;
  if (Drops(feature)) {
    for (int64_t i = start; i < stop; ++i) {
      if (!Kept(feature, id(i))) continue;
      if (feature.weights) out.scales[kept] = feature.weights[i];
      out.rows[kept++] = id(i) + first_row;
    }
  } else {
    for (int64_t i = start; i < stop; ++i) out.rows[kept++] = id(i) + first_row;
    if (feature.weights) std::copy(feature.weights + start, feature.weights + stop, out.scales);
  }
  std::fill_n(out.bags, kept, number);
  if (feature.weights) {
    Normalize(feature.combiner, out.scales, kept);
  } else if (out.scales && kept > 0) {
    const double count = feature.combiner == Combiner::kSum ? 1 : kept;
    const float scale = 1 / (feature.combiner == Combiner::kSqrtn ? std::sqrt(count) : count);
    std::fill_n(out.scales, kept, scale);
  }
  return kept;
}

void PackAlone(const Feature feature, const PackTask task, Outputs out) {
  WithIds(feature, [&](auto id) {
    if (Drops(feature) || out.scales) {
      for (int64_t bag = task.begin; bag < task.end; ++bag) {
        out = out.From(PackBag(feature, id, bag, task.first_bag + feature.BagNumber(bag), out));
      }
      return;
    }
    const int64_t from = feature.BagStart(task.begin), to = feature.BagStart(task.end);
    for (int64_t i = from; i < to; ++i) out.rows[i - from] = id(i) + feature.first_row;
    NumberBags(feature, task.begin, task.end, task.first_bag, out.bags);
  });
}

void PackJoined(const Feature* features, const PackTask task, Outputs out) {
  const int64_t count = task.features, examples = task.end - task.begin;
  int64_t number = task.first_bag + task.begin * count;
  const auto has_one_each = [](const Feature& f) {
    return !f.splits && f.length == 1 && !Drops(f);
  };
  if (!out.scales && std::all_of(features, features + count, has_one_each)) {
    for (int64_t f = 0; f < count; ++f) {
      WithIds(features[f], [=, first_row = features[f].first_row](auto id) {
        for (int64_t i = 0; i < examples; ++i)
          out.rows[i * count + f] = id(task.begin + i) + first_row;
      });
    }
    return std::iota(out.bags, out.bags + examples * count, number);
  }
  std::vector<int64_t> next_bags(count);
  for (int64_t f = 0; f < count; ++f) next_bags[f] = BagsOf(task, features[f]).begin;
  for (int64_t example = task.begin; example < task.end; ++example) {
    for (int64_t f = 0; f < count; ++f, ++number) {
      const Feature& feature = features[f];
      if (next_bags[f] == feature.bags || feature.BagNumber(next_bags[f]) != example) continue;
      WithIds(feature,
              [&](auto id) { out = out.From(PackBag(feature, id, next_bags[f]++, number, out)); });
    }
  }
}

// Where a task of a lone feature ends, if it starts at `bag`.
int64_t EndOfTask(const Feature& feature, int64_t bag) {
  int64_t end = bag + kTaskIds / std::max<int64_t>(feature.length, 1);
  if (const int64_t* splits = feature.splits) {
    end = std::lower_bound(splits + bag, splits + feature.bags, splits[bag] + kTaskIds) - splits;
  }
  return std::clamp(end, bag + 1, feature.bags);
}

// Cuts the features, and each group of joined ones, into tasks of about kTaskIds ids.
std::vector<PackTask> TasksOf(const std::vector<Feature>& features) {
  std::vector<PackTask> tasks;
  const int64_t size = features.size();
  for (int64_t index = 0, count, first_bag = 0; index < size; index += count) {
    const Feature& feature = features[index];
    int64_t ids = feature.BagStart(feature.bags);
    for (count = 1; index + count < size && features[index + count].joins; ++count) {
      ids += features[index + count].BagStart(features[index + count].bags);
    }
    const int64_t last = count == 1 ? feature.bags : ids > 0 ? feature.AllBags() : 0;
    for (int64_t begin = 0, end; begin < last; begin = end) {
      end = count == 1 ? EndOfTask(feature, begin)
                       : std::min(begin + kTaskIds * last / ids + 1, last);
      tasks.push_back({index, count, begin, end, first_bag, 0});
    }
    first_bag += count * feature.AllBags();
  }
  return tasks;
}

}  // namespace

BagPacker::BagPacker(const std::vector<Feature>& features, Team& team)
    : features_(features), tasks_(TasksOf(features)) {
  int64_t droppable = 0;
  for (const Feature& feature : features) {
    scaled_ |= feature.weights || feature.combiner != Combiner::kSum;
    if (Drops(feature)) droppable += feature.BagStart(feature.bags);
  }
  // Until the last loop, `first_output` is how many ids the task keeps.
  team.ForEachIf(droppable > 2 * kTaskIds, tasks_.size(), [&](int64_t index) {
    PackTask& task = tasks_[index];
    for (int64_t f = task.feature; f < task.feature + task.features; ++f) {
      task.first_output += CountKept(features[f], BagsOf(task, features[f]));
    }
  });
  for (PackTask& task : tasks_) kept_ += std::exchange(task.first_output, kept_);
}

void BagPacker::AddTables(const std::vector<int64_t>& tables, const int32_t* bags,
                          int64_t* rows) const {
  int64_t i = kept_ - 1;
  for (auto task = tasks_.rbegin(); task != tasks_.rend(); ++task) {
    const int32_t first_bag = task->first_bag, count = task->features;
    for (; i >= task->first_output; --i) {
      rows[2 * i] = rows[i];
      rows[2 * i + 1] = tables[task->feature + (count == 1 ? 0 : (bags[i] - first_bag) % count)];
    }
  }
}

std::optional<BadId> BagPacker::Write(int64_t* rows, int32_t* bags, float* scales,
                                      Team& team) const {
  const Outputs all{rows, bags, scaled_ ? scales : nullptr};
  std::vector<std::optional<BadId>> bad(tasks_.size());
  team.ForEachIf(kept_ > 2 * kTaskIds, tasks_.size(), [&](int64_t index) {
    const PackTask task = tasks_[index];
    RunOn(team.isa(), [&](auto) {
      for (int64_t f = task.feature; f < task.feature + task.features; ++f) {
        if ((bad[index] = FindBadId(features_[f], f, BagsOf(task, features_[f])))) return;
      }
      if (task.features == 1)
        return PackAlone(features_[task.feature], task, all.From(task.first_output));
      PackJoined(&features_[task.feature], task, all.From(task.first_output));
    });
  });
  const auto first = std::find_if(bad.begin(), bad.end(), [](auto& id) { return id.has_value(); });
  return first == bad.end() ? std::nullopt : *first;
}

}  // namespace tf_sparse
