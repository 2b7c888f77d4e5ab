"""Handles Keras's name patterns that aim at one table among several that share a variable.

Keras matches them with variables, and a collection's variable is a whole stack, with a name such as
"tables/embeddings0". A pattern that names one of its tables would match nothing, in silence.
"""

import re
from collections.abc import Sequence

import keras

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import hooks
from tf_sparse.tables.storage import Storage


def _table_names(storage: Storage) -> list[str]:
    return [section.name for section in storage.layout.sections if section.name]


def decaying_tables(optimizer: keras.Optimizer, storage: Storage) -> tuple[bool, ...]:
    """Returns False for each of the stack's tables that `exclude_from_weight_decay` names."""
    pattern = hooks.decay_exclusion(optimizer)
    names = (section.name for section in storage.layout.sections)
    return tuple(not (pattern and name and pattern.search(name)) for name in names)


def _remedy(storage: Storage, named: Sequence[str], for_whole_stack: str) -> str:
    """Returns the advice for a pattern that names some of a stack's tables, or all of them."""
    others = [name for name in _table_names(storage) if name not in named]
    if not others:
        return for_whole_stack
    return f"That variable also holds {others}, so move {list(named)} to a layer of their own."


def _matches(pattern: str, storage: Storage, table: str) -> bool:
    """Whether the pattern matches any path that a user might expect the table to have."""
    layer = storage.path.rpartition("/")[0]
    paths = table, f"{layer}/{table}", f"{layer}/{table}/embeddings", f"{storage.path}/{table}"
    return any(re.fullmatch(pattern, path) for path in paths)


def check_optimizer_map(optimizer: keras.Optimizer, storage: Storage, path: str) -> None:
    """Raises if a calling `MultiOptimizer` has a pattern for a table that would have no effect."""
    for pattern, wanted in hooks.mapped_optimizers(call_stack.calling_optimizers()):
        if wanted is optimizer or pattern == path or re.fullmatch(pattern, path):
            continue
        named = [name for name in _table_names(storage) if _matches(pattern, storage, name)]
        if named:
            exact = f"Use the pattern '{storage.path}(_.*)?' instead."
            raise ValueError(
                f"The pattern '{pattern}' of the OptimizerMap names the tables {named}, but Keras "
                f"matches it with their variable, '{storage.path}', and so would give them to "
                f"another optimizer. {_remedy(storage, named, exact)} If the pattern is not meant "
                "for these tables, make it narrower."
            )


def check_stock_optimizer(optimizer: keras.Optimizer, storage: Storage, path: str) -> None:
    """Raises if one of Keras's optimizers would ignore a pattern that names a table."""
    if not _table_names(storage):
        return
    check_optimizer_map(optimizer, storage, path)
    pattern = hooks.decay_exclusion(optimizer)
    if not (optimizer.weight_decay and pattern) or pattern.search(path.rpartition("/")[2]):
        return
    if named := [name for name in _table_names(storage) if pattern.search(name)]:
        exact = f"Exclude '{storage.name}' instead."
        raise ValueError(
            f"`exclude_from_weight_decay` names the tables {named}, but {type(optimizer).__name__} "
            f"sees only their variable, '{storage.path}'. {_remedy(storage, named, exact)} An "
            "optimizer of tf_sparse can exclude any table by its name."
        )
