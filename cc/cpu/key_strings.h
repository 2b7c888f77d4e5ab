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
  // An offer lasts for this many updates, or until far more than `room` others are made.
  static constexpr int64_t kUpdatesKept = 64;

  explicit KeyStrings(int64_t room) : most_offers_(std::max<int64_t>(4 * room, 1 << 16)) {}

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
    Offered& offer = offers_[key];
    if (offer.lookups++ == 0) offer.text = text;
    if (std::exchange(offer.update, updates_) != updates_) by_age_.emplace_back(updates_, key);
    if (static_cast<int64_t>(by_age_.size()) > most_offers_) LapseOldest();
  }

  // The string that is on offer for a key, or an empty one.
  std::string_view OnOffer(int64_t key) const {
    const auto offer = offers_.find(key);
    return offer == offers_.end() ? std::string_view() : offer->second.text;
  }

  void Claim(int64_t place, int64_t key) {
    if (const auto offer = offers_.extract(key)) SetIfUnknown(place, offer.mapped().text);
  }

  // An update has left the key waiting. Its string stays only for the gradients of other lookups.
  void Decline(int64_t key) {
    const auto offer = offers_.find(key);
    if (offer != offers_.end() && --offer->second.lookups == 0) offers_.erase(offer);
  }

  // A key that loses its place may be in a gradient that is on its way, and be admitted again.
  void Release(int64_t place, int64_t key) {
    if (At(place).empty()) return;
    Offer(key, At(place));
    std::string().swap(by_place_[place]);
  }

  void Forget(int64_t key) { offers_.erase(key); }

  void EndUpdate() {
    ++updates_;
    while (!by_age_.empty() && by_age_.front().first < updates_ - kUpdatesKept) LapseOldest();
  }

 private:
  struct Offered {
    std::string text;
    int64_t lookups = 0, update = -1;  // how many have made the offer, and when the last did
  };

  void LapseOldest() {
    const auto [update, key] = by_age_.front();
    by_age_.pop_front();
    const auto offer = offers_.find(key);
    if (offer != offers_.end() && offer->second.update == update) offers_.erase(offer);
  }

  int64_t most_offers_, updates_ = 0;
  std::deque<std::string> by_place_;  // which grows without a pause
  std::unordered_map<int64_t, Offered> offers_;
  std::deque<std::pair<int64_t, int64_t>> by_age_;  // the update and the key of each offer
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_STRINGS_H_
