"""Changes what `jit_compile` means for one model, where Keras would compile each whole step."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import tensorflow as tf

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def replace_jit_compile(model: keras.Model, of_step: Wrapper, of_function: Wrapper) -> None:
    """Patches one model, so that `jit_compile` gives it uncompiled steps with these wrappers.

    The first wraps what is traced, and the second what Keras's loop calls. Keras has decided to
    compile a step before it calls any layer, so no layer could do this from its `call`.
    """
    for kind in ("train", "test", "predict"):
        if not isinstance(getattr(model, name := f"make_{kind}_function"), _Maker):
            setattr(model, name, _Maker(model, kind, of_step, of_function))


def is_replaced(model: keras.Model) -> bool:
    return isinstance(model.make_train_function, _Maker)


class _Maker:
    """Stands in for a model's `make_train_function`, or for one of its two siblings."""

    def __init__(
        self, model: keras.Model, kind: str, of_step: Wrapper, of_function: Wrapper
    ) -> None:
        self.model, self.kind, self.of_step, self.of_function = model, kind, of_step, of_function
        self.stock = getattr(model, f"make_{kind}_function")

    def __call__(self, force: bool = False) -> Any:
        model, name = self.model, f"{self.kind}_function"
        make = partial(self.stock, force) if force else self.stock  # a subclass's may lack `force`
        is_made = getattr(model, name) is not None and not force
        if is_made or model.run_eagerly or not model.jit_compile:
            return make()
        with self._disguised():
            make()
        function = getattr(model, name)
        # Keras reads `predict_step` only when it traces, which is later.
        if self.kind == "predict" and hasattr(function, "python_function"):
            function = tf.function(self.of_step(function.python_function), reduce_retracing=True)
        setattr(model, name, self.of_function(function))
        return getattr(model, name)

    @contextlib.contextmanager
    def _disguised(self) -> Iterator[None]:
        """Gives the model the wrapped step, and no `jit_compile`, until the block ends."""
        attributes, name = vars(self.model), f"{self.kind}_step"
        assigned = {name: attributes[name]} if name in attributes else {}
        attributes[name] = self.of_step(getattr(self.model, name))
        self.model.jit_compile = False
        try:
            yield
        finally:
            del attributes[name]
            attributes.update(assigned)
            self.model.jit_compile = True
