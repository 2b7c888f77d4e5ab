"""The arrays that `get_weights` returns for a table that is sharded or stacked."""

from typing import Any, Self, TypeAlias

import numpy as np

# The ids that a shard holds: a range, or for a collection one for each table's name.
HeldIds: TypeAlias = range | dict[str | None, range]


class ShardValues(np.ndarray):
    """A NumPy array of one shard's rows, which remembers the ids that they belong to.

    `set_weights` compares those with its own shard's, because other rows may have the same shape.
    """

    held: HeldIds | None

    def __new__(cls, values: np.ndarray, held: HeldIds | None) -> Self:
        labelled = values.view(cls)
        labelled.held = held
        return labelled

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce__(self) -> Any:
        return ShardValues, (np.asarray(self), self.held)
