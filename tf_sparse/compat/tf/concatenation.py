"""Recognises the ops that TensorFlow traces as the gradient of `tf.concat`.

They copy each input's part out of the whole gradient: by one split if there are many inputs, and
otherwise by a slice for each. If TensorFlow comes to trace other ops, those copies are made again.
"""

from typing import NamedTuple

import tensorflow as tf


class Columns(NamedTuple):
    """A tensor's elements, in order, as `length` columns of `whole` reshaped to [-1, total]."""

    whole: tf.Tensor
    total: int
    first: int
    length: int


def columns_behind(gradient: tf.Tensor) -> Columns | None:
    """Returns what a gradient was cut from, if that was a concatenation of known sizes."""
    while _made_by(gradient, "Reshape"):
        gradient = gradient.op.inputs[0]
    if _made_by(gradient, "SplitV"):
        whole, sizes, axis = gradient.op.inputs
        packed = _made_by(sizes, "Squeeze", "Slice", "Pack")
        shapes, place = list(packed.inputs) if packed else [], gradient.value_index
    elif _made_by(gradient, "Slice") and _made_by(gradient.op.inputs[1], "ConcatOffset"):
        whole, begin, _ = gradient.op.inputs
        (axis, *shapes), place = begin.op.inputs, begin.value_index
    else:
        return None
    number = tf.get_static_value(axis.op.inputs[0]) if _made_by(axis, "FloorMod") else None
    if number is None or not shapes:
        return None
    counts = [_static_shape(shape)[int(number) :].num_elements() for shape in shapes]
    if None in counts:
        return None
    return Columns(whole, sum(counts), sum(counts[:place]), counts[place])


def _made_by(tensor: tf.Tensor, *types: str) -> tf.Operation | None:
    """Follows the first inputs back through ops of these types, and returns the last."""
    op = None
    for wanted in types:
        tensor = tensor if op is None else op.inputs[0]
        if not tf.is_symbolic_tensor(tensor) or (op := tensor.op).type != wanted:
            return None
    return op


def _static_shape(shape: tf.Tensor) -> tf.TensorShape:
    """Returns what is known of a vector that holds a shape."""
    if _made_by(shape, "ShapeN"):
        return shape.op.inputs[shape.value_index].shape
    return tf.TensorShape(tf.get_static_value(shape))
