// Turns the bags of many features into one list of rows, each with its bag and its multiplier.
#ifndef TF_SPARSE_CC_CPU_PACK_BAGS_H_
#define TF_SPARSE_CC_CPU_PACK_BAGS_H_

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "cc/cpu/team.h"

namespace tf_sparse {

enum class Combiner { kSum, kMean, kSqrtn };

struct Feature {
  int64_t BagStart(int64_t bag) const { return splits ? splits[bag] : bag * length; }
  int64_t BagNumber(int64_t bag) const { return numbers ? numbers[bag] : bag; }
  int64_t AllBags() const { return bags + unlisted_bags; }

  std::variant<const int32_t*, const int64_t*> ids;
  const float* weights = nullptr;  // one for each id; null: ones
  int64_t bags = 0;
  const int64_t* splits = nullptr;  // bags + 1, ascending from 0; null: each bag has `length` ids
  int64_t length = 1;

  int64_t rows = 0;       // of its table
  int64_t first_row = 0;  // of that among the stacked tables
  Combiner combiner = Combiner::kSum;
  bool drops_zero = false;     // as padding
  bool drops_outside = false;  // instead of refusing
  bool keyed = false;          // whether any id is valid, as a key of a dynamic table is

  // A feature may leave out its empty bags, so that they cost nothing. Those that it lists then
  // have ascending `numbers`.
  const int32_t* numbers = nullptr;
  int64_t unlisted_bags = 0;

  int64_t stride = 1;  // from one id to the next, as down a column of a matrix
  // Whether its bags alternate with those of the feature before it, which must have as many. Bag b
  // of the second of three such features has the number 3 * b + 1, counted from the first's first.
  bool joins = false;
};

struct BadId {
  int64_t feature, position, id;
};

// Some bags of one feature, or of several that are joined.
struct PackTask {
  int64_t feature, features;  // the first, and how many
  int64_t begin, end;         // a lone feature's listed bags, or else examples
  int64_t first_bag;          // of the first feature
  int64_t first_output;
};

// Counts the ids that are kept and then writes them, so that the caller can allocate the outputs in
// between. Bags are numbered on through the features. There may be kMaxIds bags, and as many ids.
class BagPacker {
 public:
  // `features` must outlive this object.
  BagPacker(const std::vector<Feature>& features, Team& team);

  int64_t kept() const { return kept_; }
  bool scaled() const { return scaled_; }  // whether any multiplier can differ from 1

  // Given what Write wrote, with room in `rows` for as many again, follows each row by its
  // feature's entry of `tables`.
  void AddTables(const std::vector<int64_t>& tables, const int32_t* bags, int64_t* rows) const;

  // Writes kept() of each, but `scales` only if scaled(). Returns the first id that is refused.
  std::optional<BadId> Write(int64_t* rows, int32_t* bags, float* scales, Team& team) const;

 private:
  const std::vector<Feature>& features_;
  std::vector<PackTask> tasks_;
  int64_t kept_ = 0;
  bool scaled_ = false;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_PACK_BAGS_H_
