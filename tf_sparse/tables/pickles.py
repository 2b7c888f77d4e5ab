"""Keeps pickles independent of where this package defines its classes.

A pickle names the module of each class in it. New ones name only the public modules. Those of
earlier releases name private modules that are gone, which this file stands in for.
"""

import sys
from types import ModuleType
from typing import Any

from tf_sparse.arguments import taken_by
from tf_sparse.cluster.compression import Float16, Threshold, TopK
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import DynamicTable
from tf_sparse.tables.shard import ShardValues

_COMPRESSIONS: dict[str, object] = {kind.__name__: kind for kind in (Float16, Threshold, TopK)}


class _EarlierTable(Table):
    """Stands for `Table` in an earlier pickle, and becomes one when it is given its options."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        added_later = {"learning_rate_scale": 1.0, "trainable": True, "track_changes": False}
        vars(self).update(added_later | state)
        self.__class__ = Table  # type: ignore[assignment]


class _EarlierDynamicTable(DynamicTable):
    """Stands for `DynamicTable` in an earlier pickle, where it has a `Table`'s options too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(taken_by(DynamicTable, state))
        self.__class__ = DynamicTable  # type: ignore[assignment]


# What the pickles of earlier releases ask of each module.
_EARLIER_MODULES: dict[str, dict[str, object]] = {
    "distribute.compression": _COMPRESSIONS,
    "distribute.sharded_array": {"_shard_values": ShardValues},
    "layers.dynamic_table": {"DynamicTable": _EarlierDynamicTable},
    "layers.table": {"Table": _EarlierTable},
    "storage": {},
    "storage.shard": {"shard_values": ShardValues},
}


def register(*exported: type) -> None:
    """Gives public names to these classes of `tf_sparse`, and makes the old modules importable."""
    for kind in exported:
        kind.__module__ = "tf_sparse"
    for compression in _COMPRESSIONS.values():
        compression.__module__ = "tf_sparse.distribute"
    for name, contents in _EARLIER_MODULES.items():
        module = sys.modules[f"tf_sparse.{name}"] = ModuleType(f"tf_sparse.{name}")
        vars(module).update(contents)
