"""What an optimizer keeps for each variable that it writes."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from tf_sparse.step.options.accumulation import Accumulator
from tf_sparse.step.options.averaging import MovingAverage
from tf_sparse.step.options.constraints import Constraint
from tf_sparse.tables.shard import Shard, Weight
from tf_sparse.transport.messages import Destination


@dataclass(frozen=True)
class Slot:
    """One array of a rule's state. It has the weight's shape, or `by_row` a value for each row."""

    name: str
    initial_value: float = 0.0
    by_row: bool = False
    counts: bool = False  # whether it holds int64, and not floats
    given_value: float | None = None  # what it gets for a row that is given, if that matters

    @classmethod
    def of_counts(cls, name: str) -> "Slot":
        return cls(name, by_row=True, counts=True)


@dataclass(frozen=True, eq=False)
class Target(Destination):
    """A destination, with all else that its update needs."""

    weight_index: int  # the same for all the shards of a stack, and all the copies of a weight
    is_table: bool
    states: list[tf.Variable]
    decays: tuple[bool, ...]  # for each table of a stack, or else one for the whole weight
    constraint: Constraint | None
    accumulator: Accumulator | None
    average: MovingAverage | None


def is_table(weight: Weight) -> bool:
    """Tables are ours, those of `keras.layers.Embedding`, and matrices that no layer owns."""
    if isinstance(weight, Shard):
        return True
    unowned = not isinstance(weight, keras.Variable) or weight.path == weight.name
    return len(weight.shape) == 2 and (unowned or weight.name == "embeddings")
