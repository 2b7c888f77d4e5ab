"""Finds the mask that Keras's recurrent layers compute for their output, but do not attach."""

from typing import Any

import keras
from keras.src.backend.common import masking

from tf_sparse.compat.keras import wiring

_RECURRENT = keras.layers.RNN | keras.layers.Bidirectional


def dropped_mask(tensor: Any) -> keras.KerasTensor | None:
    """Returns the mask that a symbolic tensor has, or would have if no layer had dropped it.

    Each layer since the nearest masked tensors is asked for its mask. The result is None for a real
    tensor, which has no such history.
    """
    if not isinstance(tensor, keras.KerasTensor):
        return None
    found: dict[int, keras.KerasTensor | None] = {}
    pending = [tensor]
    while pending:
        current = pending[-1]
        mask = masking.get_keras_mask(current)
        if mask is None and (source := _source_of(current)):
            layer, inputs, place = source
            if unknown := [t for t in keras.tree.flatten(inputs) if id(t) not in found]:
                pending += unknown
                continue
            masks = keras.tree.map_structure(lambda given: found[id(given)], inputs)
            mask = _mask_after(layer, inputs, masks, place)
        found[id(pending.pop())] = mask
    mask = found[id(tensor)]
    return mask if mask is not None and len(mask.shape) == len(tensor.shape) - 1 else None


def _source_of(tensor: Any) -> tuple[keras.Layer, Any, int] | None:
    """Returns the layer that made a tensor, its input and the output's place, if masks pass."""
    if not hasattr(tensor, "_keras_history"):
        return None
    call, place = wiring.origin_of(tensor)
    layer, arguments, _ = wiring.parts_of(call)
    passes = isinstance(layer, _RECURRENT | keras.layers.TimeDistributed)
    passes |= isinstance(layer, keras.Layer) and layer.supports_masking
    # Such a layer reverses its output in time, but not its mask.
    reverses = getattr(layer, "go_backwards", False)
    return (layer, arguments[0], place) if arguments and passes and not reverses else None


def _mask_after(layer: keras.Layer, inputs: Any, masks: Any, place: int) -> Any:
    """Returns the mask of a layer's output number `place`, given the masks of its inputs."""
    if all(mask is None for mask in keras.tree.flatten(masks)):
        return None
    if isinstance(layer, keras.layers.TimeDistributed):
        return masks
    if isinstance(layer, _RECURRENT):  # whose first output is the sequence, and the others states
        return keras.tree.flatten(masks)[0] if layer.return_sequences and place == 0 else None
    outputs = keras.tree.flatten(layer.compute_mask(inputs, masks))
    return outputs[place] if place < len(outputs) else None
