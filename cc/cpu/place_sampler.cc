#include "cc/cpu/place_sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "cc/cpu/key_set.h"

namespace tf_sparse {
namespace {

constexpr size_t kMostTrees = 4, kSmallCounts = 1024;

// Returns the child that `*offset` falls in, and leaves it counting from that child's start.
// Rounding may put it past the end, and then it falls in the last child that has any weight.
int64_t Descend(const double* children, int64_t count, double* offset) {
  int64_t last = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (children[i] == 0) continue;
    if (*offset < children[i]) return i;
    *offset -= children[last = i];
  }
  *offset = children[last];
  return last;
}

}  // namespace

PlaceSampler::Tree::Tree(int64_t room, double power) : power(power) {
  for (size_t count = 0; count < kSmallCounts; ++count) {
    of_small_counts.push_back(std::pow(count, power));
  }
  int64_t nodes = room;
  do {
    nodes = (nodes + kWays - 1) / kWays;
    levels.push_back(MakePages<double>(nodes + kWays));
  } while (nodes > 1);
}

void PlaceSampler::Tree::WeighBlock(const KeySet& set, int64_t block, double* weights) const {
  for (int64_t i = 0, place = block * kWays; i < kWays; ++i, ++place) {
    weights[i] = 0;
    if (place >= set.end() || set[place].is_free()) continue;
    const size_t count = set[place].stamp.count();
    weights[i] = count < kSmallCounts ? of_small_counts[count] : std::pow(count, power);
  }
}

void PlaceSampler::Tree::Refresh(const KeySet& set, std::vector<int64_t> nodes) {
  for (size_t level = 0; level < levels.size(); ++level) {
    for (int64_t& node : nodes) {
      double weights[kWays];
      if (level == 0) WeighBlock(set, node, weights);
      const double* const children = level == 0 ? weights : &levels[level - 1][node * kWays];
      levels[level][node] = std::accumulate(children, children + kWays, 0.0);
      node /= kWays;
    }
    nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  }
}

const PlaceSampler::Tree& PlaceSampler::FreshTree(const KeySet& set, double power) {
  std::sort(stale_.begin(), stale_.end());
  for (Tree& tree : trees_) tree.Refresh(set, stale_);
  for (int64_t block : stale_) is_stale_[block] = false;
  stale_.clear();
  for (const Tree& tree : trees_) {
    if (tree.power == power) return tree;
  }
  if (!is_stale_) is_stale_ = MakePages<bool>(room_ / kWays + 1);
  std::vector<int64_t> blocks((set.end() + kWays - 1) / kWays);
  std::iota(blocks.begin(), blocks.end(), 0);
  Tree tree(room_, power);
  tree.Refresh(set, std::move(blocks));
  if (trees_.size() == kMostTrees) trees_.erase(trees_.begin());
  trees_.push_back(std::move(tree));
  reads_counts_ |= power != 0;
  return trees_.back();
}

double PlaceSampler::Draw(const KeySet& set, double power, const double* uniforms, int64_t count,
                          int64_t* keys, double* weights) {
  const std::lock_guard lock(mutex_);
  const Tree& tree = FreshTree(set, power);
  const double total = tree.levels.back()[0];
  std::fill_n(keys, count, 0);
  std::fill_n(weights, count, 0.0);
  if (total == 0) return 0;
  // All draws go down one level at a time, so that their cache misses overlap. Meanwhile `keys` has
  // each one's node, and `weights` its offset there.
  for (int64_t i = 0; i < count; ++i) weights[i] = uniforms[i] * total;
  for (auto level = tree.levels.rbegin() + 1; level != tree.levels.rend(); ++level) {
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(&(*level)[keys[i] * kWays]);
    for (int64_t i = 0; i < count; ++i) {
      keys[i] = keys[i] * kWays + Descend(&(*level)[keys[i] * kWays], kWays, &weights[i]);
    }
  }
  for (int64_t i = 0; i < count; ++i) __builtin_prefetch(&set[keys[i] * kWays]);
  for (int64_t i = 0; i < count; ++i) {
    double of_block[kWays];
    tree.WeighBlock(set, keys[i], of_block);
    const int64_t child = Descend(of_block, kWays, &weights[i]);
    keys[i] = set[keys[i] * kWays + child].key;
    weights[i] = of_block[child];
  }
  return total;
}

}  // namespace tf_sparse
