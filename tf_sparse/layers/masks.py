"""Lets logits and scores keep the mask of the vectors that the rows were multiplied by."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tf_sparse.compat.keras import wiring

# Those masks in the running call, by feature. Keras asks for a mask without the call's arguments.
_kept: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "masks", default=None
)


@contextlib.contextmanager
def keeping(masks: Mapping[str, Any]) -> Iterator[None]:
    """Gives the outputs of these features, in the block's call, these masks. None means no mask."""
    token = _kept.set(masks)
    try:
        yield
    finally:
        _kept.reset(token)


def kept() -> Mapping[str, Any]:
    return _kept.get() or {}


def of_vectors(vectors: Any, argument: str, kwargs: dict[str, Any]) -> Any:
    """Returns the mask of some vectors, or of each in a dict, unless `kwargs[argument]` gives it.

    It also puts the mask there, so that a functional model passes it on when it runs.
    """
    if kwargs.get(argument) is not None:
        return kwargs[argument]
    masks = keras.tree.map_structure(wiring.mask_of, vectors)
    if any(mask is not None for mask in keras.tree.flatten(masks)):
        kwargs[argument] = masks
    return masks
