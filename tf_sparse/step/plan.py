"""What an optimizer hands to update.py: its settings, and the variables that it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.cluster.compression import Compression
from tf_sparse.ops.apply import Rule
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Gradient
from tf_sparse.step.options.accumulation import Accumulator
from tf_sparse.step.options.averaging import MovingAverage
from tf_sparse.step.options.skipping import Skipping
from tf_sparse.tables.shard import Weight
from tf_sparse.tables.table import Constraint
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import Destination, SendOptions


@dataclass(frozen=True, eq=False)
class Target(Destination):
    """A variable that a step writes, with its optimizer state and its options."""

    weight_index: int  # the same for all the shards of a stack, and all the copies of a weight
    is_table: bool
    states: list[tf.Variable]
    decays: tuple[bool, ...]  # for each table of a stack, or else one for the whole weight
    learning_rate_scale: float
    constraint: Constraint | None
    accumulator: Accumulator | None
    average: MovingAverage | None

    @property
    def decays_in_part(self) -> bool:
        """Whether weight decay applies to only some of its stack's tables."""
        return len(set(self.decays)) > 1

    def counted_rows(self, decays: bool) -> list[int]:
        """Returns the bounds of the tables that decay, or that do not, if the rule counts for them.

        tables/traffic.py says what it counts. Where rows change hands, their index does that.
        """
        if self.shard is None or not self.shard.storage.has_stable_rows:
            return []
        runs = self.shard.storage.layout.runs(self.shard.index)
        if self.decays_in_part:
            runs = [run for run in runs if self.decays[run.section] == decays]
        return [bound for run in runs for bound in (run.start, run.start + len(run.rows))]


class WeightGradient(NamedTuple):
    """What one replica's tape gave for one weight. A stack with all its shards is one weight."""

    weight: Weight  # for a stack, its first shard
    gradients: Sequence[Gradient | None]  # one, or one for each shard, of which some may be None
    targets: Sequence[Target]  # all of this process's


@dataclass(frozen=True)
class UpdatePlan:
    """An optimizer's settings for one update. Those without a comment are Keras's arguments."""

    transport: Transport
    mode: Mode
    targets: Sequence[Target]  # all that the optimizer has, with or without a gradient
    rule: Callable[[bool, tf.Tensor], Rule]  # from whether it is for tables, and the step's number
    read_learning_rate: Callable[[], Any]
    step_counter: tf.Variable  # of calls of `apply`
    duplicates: str
    l2: float
    weight_decay: float | None
    loss_scale: float
    accumulation_steps: int | None
    clipvalue: float | None
    clipnorm: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_overwrite_frequency: int | None  # None without `use_ema`
    compression: Compression | None
    skipping: Skipping | None  # None without `skip_non_finite`

    @property
    def clip_limit(self) -> float:
        return self.clipvalue or self.clipnorm or self.global_clipnorm or 0.0

    @property
    def send_options(self) -> SendOptions:
        for_means, judges = self.duplicates == "mean", self.skipping is not None
        return SendOptions(for_means, self.compression, self.loss_scale, judges)


class Work(NamedTuple):
    """One optimizer's part of a step. There are several if tables have their own optimizers."""

    plan: UpdatePlan
    weights: Sequence[WeightGradient]
