"""Lets logits and scores keep the mask of the vectors that the rows were multiplied by."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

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

    It also puts a symbolic mask there, so that a functional model passes it on when it runs.
    """
    if kwargs.get(argument) is not None:
        return kwargs[argument]
    masks = keras.tree.map_structure(lambda v: wiring.mask_of(v, argument not in kwargs), vectors)
    if any(isinstance(mask, keras.KerasTensor) for mask in keras.tree.flatten(masks)):
        kwargs[argument] = masks
    return masks


def of_queries(queries: Any, kwargs: dict[str, Any]) -> Any:
    """Does as `of_vectors` for a call's queries, and refuses a `queries_mask` that does not fit."""
    masks = of_vectors(queries, "queries_mask", kwargs)
    if isinstance(queries, Mapping):
        masks = {name: masks.get(name) for name in queries}
    for vectors, mask in zip(*map(_listed, (queries, masks)), strict=True):
        shape = tf.TensorShape(getattr(vectors, "shape", None))[:-1]
        if not shape.is_compatible_with(getattr(mask, "shape", None)):
            raise ValueError(f"`queries_mask` must have the shape {shape}, but has {mask.shape}.")
    return masks


def _listed(given: Any) -> list[Any]:
    return list(given.values()) if isinstance(given, Mapping) else [given]


def may_score(layer: keras.Layer) -> bool:
    """Whether `queries` has our meaning. A subclass's `call` may use that name for its own ends."""
    parameters = inspect.signature(layer.call).parameters
    return "queries_mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
