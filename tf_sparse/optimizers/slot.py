"""The description of one array of optimizer state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """One array of a rule's state. It has the weight's shape, or `by_row` a value for each row."""

    name: str
    initial_value: float = 0.0
    by_row: bool = False
    counts: bool = False  # whether it holds int64, and not floats
    given_value: float | None = None  # what it gets for a row that is given, if that matters

    @classmethod
    def of_counts(cls, name: str) -> "Slot":
        return cls(name, by_row=True, counts=True)
