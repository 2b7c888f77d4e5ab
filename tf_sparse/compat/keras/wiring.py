"""Reads how a functional model's layers are connected, and the masks that pass between them."""

from typing import Any

import keras
from keras.src.backend.common import masking

_RECURRENT = keras.layers.RNN | keras.layers.Bidirectional


def ends_of(layer: keras.Operation) -> tuple[Any, Any] | None:
    """Returns the nests of a functional model's inputs and outputs, and None for anything else."""
    if not isinstance(layer, keras.Function):
        return None
    return layer._inputs_struct, layer._outputs_struct


def origin_of(tensor: keras.KerasTensor) -> tuple[Any, int]:
    """Returns the call that made a tensor, and the tensor's place among that call's outputs."""
    operation, call, place = tensor._keras_history
    return operation._inbound_nodes[call], place


def parts_of(call: Any) -> tuple[keras.Operation, list[Any], dict[str, Any]]:
    """Returns what was called, and its positional and keyword arguments."""
    return call.operation, list(call.arguments.args), dict(call.arguments.kwargs)


def mask_of(tensor: Any, if_dropped: bool = True) -> Any:
    """Returns the mask that a tensor has, or with `if_dropped` one that a layer has dropped.

    Keras's recurrent layers compute a mask but do not attach it, so each layer since the nearest
    masked tensors is asked again. A real tensor has no history, and so only its mask counts.
    """
    if not isinstance(tensor, keras.KerasTensor) or not if_dropped:
        return masking.get_keras_mask(tensor)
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
    call, place = origin_of(tensor)
    layer, arguments, _ = parts_of(call)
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
