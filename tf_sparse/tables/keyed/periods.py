"""Expiry by periods, such as days, which a user ends.

A key's date is the number of its last update, whatever the unit of `ttl`, so eviction stays exact.
A table therefore remembers the date on which each of its recent periods ended. With a `ttl` of 2:

    period           Monday  Tuesday  Wednesday
    its last date    40      95       130

When Wednesday ends, two whole periods have passed without the keys that are dated 40 or earlier.
"""

from typing import NamedTuple

# How far the end of a period advances the clock. The first date ends any accumulated update that is
# under way. The second is for keys that are set before the new period's first update.
DATES_BETWEEN_PERIODS = 2


class Periods(NamedTuple):
    """How many periods have ended, and the last date of each that a key may still be from."""

    ended: int = 0
    last_dates: tuple[int, ...] = ()

    def after_one_more(self, clock: int) -> "Periods":
        """Ends the period of a table whose clock has not been advanced for that yet."""
        return Periods(self.ended + 1, (*self.last_dates, clock + 1))

    def within(self, ttl: int | None) -> tuple["Periods", int]:
        """Returns the periods that `ttl` keeps, and the latest date that has expired, or else -1.

        >>> Periods(3, (40, 95, 130)).within(2)
        (Periods(ended=3, last_dates=(95, 130)), 40)
        """
        if ttl is None or len(self.last_dates) <= ttl:
            return self, -1
        return self._replace(last_dates=self.last_dates[-ttl:]), self.last_dates[-ttl - 1]
