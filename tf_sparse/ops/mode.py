"""How one lookup or one update is carried out: by which ops, on which device, and inside what."""

import dataclasses
import enum

import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import graphs
from tf_sparse.ops import library
from tf_sparse.ops.rows import compute_dtype


class BackEnd(enum.Enum):
    """The ops that do the work."""

    KERNEL = enum.auto()  # our ops
    PORTABLE = enum.auto()  # stock ops, where we have no kernel for the dtype or the device
    XLA = enum.auto()  # stock ops of fixed shapes, which cannot raise
    MAPPED = enum.auto()  # stock ops of fixed shapes, which `tf.vectorized_map` can rewrite
    EXPORT = enum.auto()  # stock ops on this process's variables, for Keras's and TF's exports

    @classmethod
    def of(cls, dtype: tf.DType, device: str = "") -> "BackEnd":
        """Returns the one for arithmetic in this dtype on this device, or else on the caller's."""
        if graphs.compiling_with_xla():
            return cls.XLA
        return cls.KERNEL if library.has_kernel(dtype, device) else cls.PORTABLE


@dataclasses.dataclass(frozen=True)
class Mode:
    """All that is decided once, when a lookup or an update is traced, and passed to its stages."""

    back_end: BackEnd
    device: str | None = None  # where the ops must run; None leaves that to the caller
    in_control_flow: bool = False  # whether a gradient must find its way out of a loop or a branch
    in_step: bool = False  # whether the trace is for a step of Keras's loops, and nothing else
    is_stateless: bool = False  # whether tensors stand in for the variables, as in `stateless_call`

    @classmethod
    def of_lookup(cls, variable: tf.Variable, device: str | None, is_stateless: bool) -> "Mode":
        """Returns the mode for reading a table that has this among its variables."""
        back_end = BackEnd.of(compute_dtype(variable.dtype), variable.device)
        if not tf.executing_eagerly() and back_end is not BackEnd.XLA:
            if call_stack.vectorized_mapping() is not call_stack.Mapping.OUTSIDE:
                back_end = BackEnd.MAPPED
            elif call_stack.exporting():
                back_end, device = BackEnd.EXPORT, None
        in_step = graphs.directly_in_strategy_run() and call_stack.in_keras_loop()
        return cls(back_end, device, graphs.in_control_flow(), in_step, is_stateless)

    @classmethod
    def of_update(cls) -> "Mode":
        """Returns the mode of a whole update. `at` narrows it down to each variable."""
        return cls(BackEnd.XLA if graphs.compiling_with_xla() else BackEnd.KERNEL)

    def at(self, variable: tf.Variable) -> "Mode":
        """Returns an update's mode for one variable, whose dtype or device may have no kernel."""
        if self.is_xla or library.has_kernel(compute_dtype(variable.dtype), variable.device):
            return self
        return dataclasses.replace(self, back_end=BackEnd.PORTABLE)

    @property
    def has_kernel(self) -> bool:
        return self.back_end is BackEnd.KERNEL

    @property
    def is_xla(self) -> bool:
        return self.back_end is BackEnd.XLA

    @property
    def is_ordinary(self) -> bool:
        """Whether the ops run as they were traced, and so may raise or be pinned to a device."""
        return self.back_end in (BackEnd.KERNEL, BackEnd.PORTABLE)

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether no tensor's size may depend on the ids' values."""
        return self.back_end in (BackEnd.XLA, BackEnd.MAPPED)

    @property
    def needs_stock_gradient(self) -> bool:
        """Whether the lookup must be a plain gather, which TensorFlow differentiates by itself."""
        return self.is_stateless or self.back_end is BackEnd.EXPORT
