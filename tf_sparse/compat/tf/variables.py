"""Makes variables that TensorFlow's public functions cannot: unseen by a trace, or unreadable."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tensorflow as tf

_DESCRIPTIONS = ("aggregation", "constraint", "device", "dtype", "name", "shape", "trainable")
_ACCESSES = (
    *("value", "read_value", "numpy", "sparse_read", "gather_nd", "__array__", "__tf_tensor__"),
    *("assign", "assign_add", "assign_sub", "batch_scatter_update", "_serialize_to_tensors"),
    *(name for name in dir(tf.Variable) if name.startswith("scatter_")),
)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Makes variables eagerly, unseen by a `tf.function`, which would otherwise trace again.

    This suits only variables that nothing earlier in the step reads. A loss scale is not one: until
    it exists, Keras's `scale_loss` uses a constant, which only the second trace replaces.
    """

    def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        return next_creator(**{**options, "experimental_enable_variable_lifting": False})

    with tf.init_scope(), tf.variable_creator_scope(create):
        yield


class OpaqueVariable(tf.Variable):
    """Passes for `original` with tapes and optimizers, but calls `refuse` on any read or write.

    This is no `ResourceVariable`, because eager ops read those without calling any method.
    It calls `on_key` when it is asked for the key under which an optimizer files a variable.
    """

    _should_act_as_resource_variable = True
    is_tensor_like = True

    def __init__(
        self,
        original: tf.Variable,
        refuse: Callable[[], NoReturn],
        on_key: Callable[[], None] = lambda: None,
    ) -> None:
        self._original, self._refuse, self.on_key = original, refuse, on_key
        self.handle = original.handle

    @property
    def _unique_id(self) -> str:
        self.on_key()
        return self._original._unique_id

    def __repr__(self) -> str:
        return f"<opaque variable {self.name}, shape={self.shape}, dtype={self.dtype.name}>"


def _described(name: str) -> property:
    return property(lambda self: getattr(self._original, name))


def _refused(self: OpaqueVariable, *args: Any, **kwargs: Any) -> NoReturn:
    self._refuse()


for _name in _DESCRIPTIONS:
    setattr(OpaqueVariable, _name, _described(_name))
for _name in _ACCESSES:
    setattr(OpaqueVariable, _name, _refused)
