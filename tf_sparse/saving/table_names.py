"""The names by which users know a model's tables, in a checkpoint and in a monitor's figures.

A table has its layer's name, and in a collection "layer/table". Tables that would share a name have
the names of the models around them in front, or else "#1", "#2" and so on at the end.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from tf_sparse.saving.manifest import Array


def by_name(weights: Sequence[Array]) -> dict[str, Array]:
    """Returns the tables among a model's weights, in their order."""
    tables = [array for array in weights if array.piece_rows and len(array.shape) == 2]
    counts = Counter(_name_of(table, False) for table in tables)
    names = [_name_of(table, counts[_name_of(table, False)] > 1) for table in tables]
    counts = Counter(names)
    return {
        f"{name}#{names[: place + 1].count(name)}" if counts[name] > 1 else name: tables[place]
        for place, name in enumerate(names)
    }


def _name_of(table: Array, with_models: bool) -> str:
    path = table.full_name.removesuffix(table.name) + table.path
    layers = path.split("/")[:-1] or [path]
    return "/".join([*(layers if with_models else layers[-1:]), *filter(None, [table.table])])


def meant_by(name: str, names: Collection[str]) -> list[str]:
    """Returns the names that a user may mean, who can leave out their first parts."""
    if name in names:
        return [name]
    return [full for full in names if f"/{full}".split("#")[0].endswith(f"/{name}")]
