"""Reads how the layers of a functional model are connected."""

from typing import Any

import keras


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
