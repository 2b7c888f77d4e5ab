"""Remembers interrupted loads and unrestored optimizer state, so a save can refuse or warn."""

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras

from tf_sparse.saving import folder
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.manifest import Array, OptimizerEntry
from tf_sparse.tables import turns
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Storage

_ACTION = "load_checkpoint"


class Unclaimed(NamedTuple):
    """Saved optimizer state that a load had nowhere to put."""

    generation: str  # which identifies the checkpoint
    optimizers: list[str]
    weights: set[str]  # the keys of the model's weights that those optimizers had trained


# By the `id` of each variable that a load has begun to write and not finished.
_half_loaded: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
# For a stack that such a load has marked, how many leading rows of each table it may have written.
_in_doubt: weakref.WeakKeyDictionary[Storage, dict[int, int]] = weakref.WeakKeyDictionary()
# The state that each model's latest load had no optimizer for.
unclaimed: weakref.WeakKeyDictionary[keras.Model, Unclaimed | None] = weakref.WeakKeyDictionary()
# The training run that each model's weights come from, as the callbacks name runs.
runs: weakref.WeakKeyDictionary[keras.Model, str | None] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def loading(
    weights: Sequence[tuple[Array, Holder]], state: Collection[keras.Variable]
) -> Iterator[None]:
    """Marks what the block writes as half loaded, unless it ends normally.

    `weights` has each saved weight with where it goes. Only a later load clears the mark.
    """
    variables = [*(holder for _, holder in weights if not isinstance(holder, Span)), *state]
    loaded: dict[Storage, dict[int, int]] = {}
    for saved, span in weights:
        if isinstance(span, Span):
            rows = saved.rows_replaced(span.shape[0])
            loaded.setdefault(span.storage, {})[span.table_index] = rows
    doubtful = {storage: _left_in_doubt(storage, tables) for storage, tables in loaded.items()}
    _half_loaded.update({id(variable): variable for variable in variables})
    _in_doubt.update({storage: loaded[storage] | doubtful[storage] for storage in loaded})
    others = [storage for storage in loaded if doubtful[storage]]  # which keep an earlier mark
    mended = loaded.keys() - others
    try:
        with turns.overwriting(mended, _ACTION), turns.overwriting(others, _ACTION, whole=False):
            yield
    except BaseException as error:
        error.add_note("The model is partly loaded. Load it again before you use it.")
        raise
    _in_doubt.update(doubtful)
    for variable in variables:
        _half_loaded.pop(id(variable), None)


def _left_in_doubt(storage: Storage, loaded: Mapping[int, int]) -> dict[int, int]:
    """Returns, by table, how many half-written rows there are if `loaded` does not cover them."""
    if not storage.half_written_by:
        return {}
    every = {span.table_index: span.shape[0] for span in storage.spans()}
    tables = _in_doubt.get(storage, every) if storage.half_written_by == _ACTION else every
    return {table: rows for table, rows in tables.items() if loaded.get(table, 0) < rows}


def require_loaded_whole(variables: Sequence[keras.Variable], action: str) -> None:
    """Raises if a load of a variable was cut short. `action` is a word such as "saved"."""
    for variable in variables:
        if id(variable) in _half_loaded:
            raise ValueError(
                f"A `load_checkpoint` into '{variable.path}' was interrupted, so the model is "
                f"partly loaded and cannot be {action}. Load that variable again with "
                "`load_checkpoint`, or build a new model. `load_weights` does not count, because "
                "Keras does not tell which variables it has written."
            )


def check_state_is_kept(
    model: keras.Model, saved_now: Sequence[OptimizerEntry], directory: str
) -> None:
    """Warns that a save lacks state that was never loaded, or refuses if it would delete that."""
    if (left := unclaimed.get(model)) is None:
        return
    cause = f"The model was loaded without the saved state of {', '.join(left.optimizers)}"
    remedy = (
        "To keep that state, compile before `load_checkpoint`, or give it `optimizer=`. To drop "
        "it, load with optimizer=False."
    )
    superseded = any(left.weights.intersection(entry.weights) for entry in saved_now)
    if not superseded and folder.generation_in(directory) == left.generation:
        raise ValueError(
            f"{cause}, and saving to {directory} would delete that state. Save to another folder. "
            f"{remedy}"
        )
    warnings.warn(f"{cause}, so the checkpoint in {directory} lacks it. {remedy}", stacklevel=4)
    if superseded:
        del unclaimed[model]
