"""Trains whole models on the GPU, and compares them with the same models on the CPU."""

import functools
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_models as models
import keras
import numpy as np
import stand_in
import tensorflow as tf
from twins import assert_alike

from benchmarks.gpu import devices
from benchmarks.gpu.part import Checks, FailedError, NotRunError, Settings, cases
from tf_sparse.ops import library

MIXED = "plain", "host_bags", "dynamic", "dynamic_on_gpu", "collection"
TWO_GPU_OPTIONS = "adam", "global_clipnorm", "accumulation", "loss_scale"
# The two devices may round a bfloat16 weight to different neighbours, at each step.
HALF_TOLERANCE = 0.03


def trained(kinds: Sequence[str], option: str, **compile_options: Any) -> keras.Model:
    model = models.build(kinds, models.OPTIONS[option]())
    # Under mixed_float16, `build` has already wrapped its optimizer in Keras's loss scaling.
    model.compile(models.OPTIONS[option](), "mse", **compile_options)
    models.fit(model)
    return model


@functools.cache
def on_cpu(kinds: tuple[str, ...], option: str) -> list[Any]:
    with tf.device("CPU:0"), mock.patch.object(library, "sees_gpu", lambda: False):
        return models.outcome(trained(kinds, option, jit_compile=False, run_eagerly=True))


def _compare(kinds: tuple[str, ...], option: str, **compile_options: Any) -> None:
    model = trained(kinds, option, **compile_options)
    if compile_options["jit_compile"] is True and not model.jit_compile:
        raise FailedError("`jit_compile=True` was dropped.")
    tolerance = HALF_TOLERANCE if "half" in kinds else 1e-5
    assert_alike(models.outcome(model), on_cpu(kinds, option), tolerance)


def _kernels_are_used() -> None:
    """Otherwise the portable form would pass the other checks in their place."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not library.has_kernel(tf.float32, "/GPU:0"):
            raise FailedError("\n".join(str(warning.message) for warning in caught))


def _watch_xla() -> Checks:
    """Returns the check that XLA compiles at all. If not, TensorFlow would just go without it."""
    dumps = Path(tempfile.mkdtemp())  # The runner removes it.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dumps}"

    def compiles() -> None:
        trained(["plain"], "adam", jit_compile=True)
        if not any(dumps.glob("*before_optimizations.txt")):
            raise FailedError("XLA compiled no program.")

    return {"XLA compiles the dense layers": compiles}


def _mixed_precision(jit_compile: bool, policy: str) -> None:
    """The weights must have moved as in float32, to within a twentieth of the way."""
    kinds, option = ("plain", "bags"), "momentum"

    def joined(arrays: Sequence[Any]) -> np.ndarray:
        return np.concatenate([np.ravel(array) for array in arrays])

    start = joined(models.contents(models.build(kinds, models.OPTIONS[option]())))
    expected = joined(on_cpu(kinds, option)[:-1])
    keras.config.set_dtype_policy(policy)
    try:  # Keras's own loss scaling would skip the steps that overflow.
        model = trained(kinds, option, jit_compile=jit_compile, auto_scale_loss=False)
    finally:
        keras.config.set_dtype_policy("float32")
    error = np.linalg.norm(joined(models.contents(model)) - expected)
    np.testing.assert_array_less(error, np.linalg.norm(expected - start) / 20)


def _start(settings: Settings, jit_compile: bool) -> None:
    if jit_compile and settings.stand_in:
        raise NotRunError("The stand-in cannot run XLA.")
    devices.start_for_checks(settings)


def tables(settings: Settings, jit_compile: bool = False) -> Checks:
    of_xla = _watch_xla() if jit_compile else {}
    _start(settings, jit_compile)

    def compare(kind: str) -> None:
        _compare((kind,), "adam", jit_compile=jit_compile)

    in_precision = functools.partial(_mixed_precision, jit_compile)
    return {
        "the CUDA kernels are used": _kernels_are_used,
        **of_xla,
        **cases(settings, "{}", compare, models.KINDS),
        **cases(settings, "{}", in_precision, ["mixed_float16", "mixed_bfloat16"]),
    }


def options(settings: Settings, jit_compile: bool = False) -> Checks:
    _start(settings, jit_compile)
    compare = functools.partial(_compare, MIXED, jit_compile=jit_compile)
    grouped = functools.partial(compare, "adam", steps_per_execution=4)
    return {**cases(settings, "{}", compare, models.OPTIONS), "four steps a call": grouped}


tables_xla = functools.partial(tables, jit_compile=True)
options_xla = functools.partial(options, jit_compile=True)


def two_gpus(settings: Settings) -> Checks:
    devices.start_for_checks(settings, logical_gpus=2)
    kinds, strategy = (*MIXED, "sharded_bags", "replicated"), stand_in.mirrored()

    def compare(option: str, steps: int = 1) -> None:
        with strategy.scope():  # where Keras refuses XLA
            model = models.build(kinds, models.OPTIONS[option]())
            model.compile(model.optimizer, "mse", steps_per_execution=steps, jit_compile=False)
        places = [weight.value.device[-5:] for weight in model.get_layer("plain").weights]
        np.testing.assert_equal(places, ["GPU:0", "GPU:1"])
        models.fit(model)
        assert_alike(models.outcome(model), on_cpu(kinds, option))

    grouped = functools.partial(compare, steps=3)
    return {
        **cases(settings, "{}", compare, TWO_GPU_OPTIONS),
        **cases(settings, "{}, three steps a call", grouped, TWO_GPU_OPTIONS),
    }
