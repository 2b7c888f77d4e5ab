"""Keeps pickles independent of where this package defines its classes.

A pickle names the module of each class in it. New ones name only the public modules. Those of
earlier releases name private modules that are gone, which this file stands in for.
"""

import sys
from types import ModuleType
from typing import Any

from tf_sparse.arguments import taken_by
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import DynamicTable
from tf_sparse.tables.shard import ShardValues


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


# The modules that earlier pickles name, and what they ask for besides today's public classes.
_EARLIER_MODULES = (
    *("distribute.compression", "distribute.sharded_array", "layers.dynamic_table", "layers.table"),
    *("optimizers.adagrad", "optimizers.adam", "optimizers.sgd", "optimizers.options"),
    *("optimizers.options.loss_scale", "storage", "storage.shard"),
)
_EARLIER_NAMES = {"Table": _EarlierTable, "DynamicTable": _EarlierDynamicTable}


def register(*public_modules: ModuleType) -> None:
    """Names each class after the module that exports it, and makes the old modules importable."""
    classes: dict[str, type] = dict.fromkeys(("shard_values", "_shard_values"), ShardValues)
    for module in public_modules:
        for name in module.__all__:
            if isinstance(kind := getattr(module, name), type):
                kind.__module__, classes[name] = module.__name__, kind
    for name in _EARLIER_MODULES:
        module = sys.modules[f"tf_sparse.{name}"] = ModuleType(f"tf_sparse.{name}")
        vars(module).update(classes | _EARLIER_NAMES)
