// The strings that a table's held keys came from.
//
// A gradient carries only keys, so a lookup offers its strings beforehand, and a key claims its own
// when it is admitted. An offer lapses after some updates, which leaves time for a late push.
#ifndef TF_SPARSE_CC_CPU_KEY_STRINGS_H_
#define TF_SPARSE_CC_CPU_KEY_STRINGS_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace tf_sparse {

class KeyStrings {
 public:
  // An offer lasts for at least this many updates, or until far more than `room` others are made.
  static constexpr int64_t kUpdatesKept = 64;

  explicit KeyStrings(int64_t room) : most_offers_(std::max<int64_t>(2 * room, 1 << 16)) {}

  // The string of the key at a place, which is empty if none is known.
  std::string_view At(int64_t place) const {
    return place < static_cast<int64_t>(by_place_.size()) ? by_place_[place] : std::string_view();
  }

  void SetIfUnknown(int64_t place, std::string_view text) {
    if (!At(place).empty()) return;
    if (place >= static_cast<int64_t>(by_place_.size())) by_place_.resize(place + 1);
    by_place_[place] = text;
  }

  void Offer(int64_t key, std::string_view text) {
    if (static_cast<int64_t>(recent_.size()) >= most_offers_) Lapse();
    recent_.try_emplace(key, text);
  }

  void Claim(int64_t place, int64_t key) {
    for (Offers* offers : {&recent_, &earlier_}) {
      if (const auto offer = offers->extract(key)) SetIfUnknown(place, offer.mapped());
    }
  }

  // A key that loses its place may be in a gradient that is on its way, and be admitted again.
  void Release(int64_t place, int64_t key) {
    if (At(place).empty()) return;
    Offer(key, At(place));
    std::string().swap(by_place_[place]);
  }

  void Forget(int64_t key) { recent_.erase(key), earlier_.erase(key); }

  void EndUpdate() {
    if (++updates_ >= kUpdatesKept) Lapse();
  }

 private:
  using Offers = std::unordered_map<int64_t, std::string>;

  void Lapse() { earlier_ = std::exchange(recent_, Offers()), updates_ = 0; }

  int64_t most_offers_, updates_ = 0;
  std::deque<std::string> by_place_;  // which grows without a pause
  Offers recent_, earlier_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_STRINGS_H_
