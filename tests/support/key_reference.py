"""The rules of a dynamic table, on plain dictionaries."""

import collections

MASK = 2**64 - 1


def owner(key, shards):
    """SplitMix64's first number from this seed, scaled to the shards."""
    x = (int(key) + 0x9E3779B97F4A7C15) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return (x ^ x >> 31) * shards >> 64


class Reference:
    """Each key has a date and a count. A held one also has the occurrences since its admission."""

    def __init__(self, limits, min_count, ttl, eviction, ttl_unit="updates"):
        self.limits, self.min_count, self.ttl, self.eviction = limits, min_count, ttl, eviction
        self.by_periods, self.periods, self.period_of = ttl_unit == "periods", 0, {}
        self.held, self.waiting, self.applied = {}, {}, {}
        self.clock, self.tallies = 0, collections.Counter()

    def _in_shard(self, keys, shard):
        return [key for key in keys if owner(key, len(self.limits)) == shard]

    def fits(self, keys):
        shards = enumerate(self.limits)
        return all(len(self._in_shard(set(keys), shard)) <= limit for shard, limit in shards)

    def update(self, keys):
        if not len(keys):
            return
        self.clock += 1
        for key, occurrences in collections.Counter(keys).items():
            was_held, self.period_of[key] = key in self.held, self.periods
            count = occurrences + (self.held.get(key) or self.waiting.pop(key, (0, 0)))[1]
            if was_held or count >= self.min_count:
                self.held[key] = self.clock, count
                first = occurrences if self.min_count == 1 else 0  # a waiting key read zeros
                self.applied[key] = self.applied[key] + occurrences if was_held else first
                self.tallies["admitted"] += not was_held
            else:
                self.waiting[key] = self.clock, count
        if self.ttl and not self.by_periods:
            self._expire(lambda key, date: date <= self.clock - self.ttl)
        self.trim(set(keys))

    def _expire(self, is_stale):
        for known in self.held, self.waiting:
            for key in [key for key, (date, _) in known.items() if is_stale(key, date)]:
                del known[key]
                self.tallies["expired"] += known is self.held

    def next_period(self, count=1):
        """Returns how many held keys have gone."""
        self.periods, before = self.periods + count, len(self.held)
        self._expire(lambda key, _: self.periods - 1 - self.period_of[key] >= self.ttl)
        return before - len(self.held)

    def trim(self, protected=()):
        for shard, limit in enumerate(self.limits):
            for known, most in ((self.held, limit), (self.waiting, 2 * limit)):
                order = -1 if known is self.held and self.eviction == "lfu" else 1
                ranks = {k: (k in protected, known[k][::order], k) for k in known}
                ranked = sorted(self._in_shard(known, shard), key=ranks.get)
                for key in ranked[: max(len(ranked) - most, 0)]:
                    del known[key]
                    self.tallies["evicted"] += known is self.held

    def drop(self, keys):
        """Returns how many of them were held or waiting."""
        return sum(bool(self.held.pop(key, 0) or self.waiting.pop(key, 0)) for key in keys)

    def stats(self):
        tallies = {name: self.tallies[name] for name in ("admitted", "expired", "evicted")}
        tallies |= {"periods": self.periods} if self.by_periods else {}
        return {"held": len(self.held), "waiting": len(self.waiting), **tallies}
