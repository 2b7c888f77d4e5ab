"""How one feature of a collection reads its table."""

import copy
from dataclasses import dataclass

from tf_sparse.tables.fixed.table import Table, checked_combiner

_THE_TABLES = "the table's"


@dataclass(frozen=True, init=False)
class Feature:
    """An entry of a collection's `features` that pools otherwise than its table says.

    So one table can serve a pooled history, and candidates that each keep their own row:

    >>> from tf_sparse import DistEmbeddingCollection
    >>> features = {"history": Feature("items", combiner="mean"), "candidates": "items"}
    >>> collection = DistEmbeddingCollection({"items": Table(100, 8)}, features)
    >>> found = collection({"history": [[1, 2, 3]], "candidates": [[4, 5]]})
    >>> tuple(found["history"].shape), tuple(found["candidates"].shape)
    ((1, 8), (1, 2, 8))

    Args:
        table: The name of the table.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, or None for a row for each id. If it is left out,
            the table's own applies.
    """

    table: str
    combiner: str | None

    def __init__(self, table: str, combiner: str | None = _THE_TABLES) -> None:
        if not isinstance(table, str):
            raise ValueError(f"`table` must be the name of a table. Received: table={table!r}")
        object.__setattr__(self, "table", table)
        own = combiner if combiner == _THE_TABLES else checked_combiner(combiner)
        object.__setattr__(self, "combiner", own)


def options_for(feature: Feature, table: Table) -> Table:
    """Returns the table's options as the feature sees them."""
    if feature.combiner in (_THE_TABLES, table.combiner):
        return table
    own = copy.copy(table)
    own.combiner, own.weights = feature.combiner, None
    return own


def as_config(feature: Feature) -> list[str | None]:
    """Returns the arguments that make it again."""
    return [feature.table] if feature.combiner == _THE_TABLES else [feature.table, feature.combiner]
