"""Remembers what a model's loads have left behind, which a later save must not pass over."""

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import keras

from tf_sparse.saving import folder
from tf_sparse.saving.manifest import OptimizerEntry


class Unclaimed(NamedTuple):
    """Saved optimizer state that a load had nowhere to put."""

    generation: str
    optimizers: list[str]
    weights: set[str]  # the keys of the model's weights that those had trained


# By the `id` of each variable that a load has begun to write and not finished.
_half_loaded: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
_unclaimed: weakref.WeakKeyDictionary[keras.Model, Unclaimed] = weakref.WeakKeyDictionary()
# The training run that each model's weights come from, as the callbacks name runs.
runs: weakref.WeakKeyDictionary[keras.Model, str | None] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def loading(variables: Collection[keras.Variable]) -> Iterator[None]:
    """If the block does not end normally, the variables stay marked until a later load does."""
    _half_loaded.update({id(variable): variable for variable in variables})
    try:
        yield
    except BaseException as error:
        error.add_note("The model is partly loaded. Load it again before you use it.")
        raise
    for variable in variables:
        _half_loaded.pop(id(variable), None)


def require_loaded_whole(variables: Sequence[keras.Variable], action: str) -> None:
    for variable in variables:
        if id(variable) in _half_loaded:
            raise ValueError(
                f"A `load_checkpoint` into '{variable.path}' was interrupted, so the model is "
                f"partly loaded and cannot be {action}. Load it again first."
            )


def note_unclaimed(model: keras.Model, unclaimed: Unclaimed | None) -> None:
    if unclaimed:
        _unclaimed[model] = unclaimed
    else:
        _unclaimed.pop(model, None)


def check_state_is_kept(
    model: keras.Model, saved_now: Sequence[OptimizerEntry], directory: str
) -> None:
    """Refuses to delete the only copy of state that was never loaded, unless it was superseded."""
    if (unclaimed := _unclaimed.get(model)) is None:
        return
    cause = f"The model was loaded without the saved state of {', '.join(unclaimed.optimizers)}"
    remedy = (
        "To keep that state, compile before `load_checkpoint`, or give it `optimizer=`. To drop "
        "it, load with optimizer=False."
    )
    superseded = any(unclaimed.weights.intersection(entry.weights) for entry in saved_now)
    if not superseded and folder.generation_in(directory) == unclaimed.generation:
        raise ValueError(
            f"{cause}, and saving to {directory} would delete that state. Save to another folder. "
            f"{remedy}"
        )
    warnings.warn(f"{cause}, so the checkpoint in {directory} lacks it. {remedy}", stacklevel=4)
    if superseded:
        del _unclaimed[model]
