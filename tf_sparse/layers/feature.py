"""How one feature of a collection reads its table."""

from dataclasses import dataclass

from tf_sparse.tables.table import TableOptions, checked_combiner

_THE_TABLES = "the table's"


@dataclass(frozen=True, init=False)
class Feature:
    """An entry of a collection's `features` that pools otherwise than its table says.

    With it, one table can serve a pooled history, and candidates that each keep their own row.

    Args:
        table: The name of the table.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, or None for a row for each id. If it is left out,
            the table's applies.

    Raises:
        ValueError: `table` is not a string, or `combiner` is none of those.

    Example:
        >>> from tf_sparse import DistEmbeddingCollection, Feature, Table
        >>> features = {"history": Feature("items", combiner="mean"), "candidates": "items"}
        >>> collection = DistEmbeddingCollection({"items": Table(100, 8)}, features)
        >>> found = collection({"history": [[1, 2, 3]], "candidates": [[4, 5]]})
        >>> tuple(found["history"].shape), tuple(found["candidates"].shape)
        ((1, 8), (1, 2, 8))
    """

    table: str
    combiner: str | None

    def __init__(self, table: str, combiner: str | None = _THE_TABLES) -> None:
        if not isinstance(table, str):
            raise ValueError(f"`table` must be the name of a table. Received: table={table!r}")
        object.__setattr__(self, "table", table)
        checked = combiner if combiner == _THE_TABLES else checked_combiner(combiner)
        object.__setattr__(self, "combiner", checked)


def options_for(feature: Feature, table: TableOptions) -> TableOptions:
    """Returns the table's options as the feature sees them."""
    return table if feature.combiner == _THE_TABLES else table.with_combiner(feature.combiner)


def as_config(feature: Feature) -> list[str | None]:
    """Returns the arguments that make the feature again."""
    return [feature.table] if feature.combiner == _THE_TABLES else [feature.table, feature.combiner]
