"""`python -m tf_sparse`: says what was built, and checks each back end on this machine.

With any argument, it is the command line of command/main.py.
"""

import importlib.metadata
import sys
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.command.main import run
from tf_sparse.ops import installation, library
from tf_sparse.ops.apply import Rule, SgdRule, Step, apply_kernel, apply_portably
from tf_sparse.ops.rows import Gradient, ids_of, values_of
from tf_sparse.optimizers.rules.adagrad import AdagradRule
from tf_sparse.optimizers.rules.adam import AdamRule

# The wheel leaves out this module, which would tie it to one version of Python.
if not installation.IS_WHEEL:
    from tf_sparse.ops import _core

INSTRUCTION_SETS = [] if installation.IS_WHEEL else _core.instruction_sets()
TOLERANCE = 1e-5
CUDA_OP = "CUDA op"
ROWS, WIDTH, IDS = 500, 61, 4000
# Each with the number of its state arrays.
RULES: list[tuple[Rule, int]] = [
    (AdamRule(0.9, 0.999, 1e-7, step=3.0), 2),
    (AdagradRule(1e-7), 1),
    (SgdRule(0.9), 1),
]

Applier = Callable[[Step, tf.Variable, list[tf.Variable], Gradient], object]


def apply_with_xla(
    step: Step, variable: tf.Variable, states: list[tf.Variable], gradient: Gradient
) -> None:
    def update(gradient: Gradient) -> None:
        apply_portably(step, variable, states, gradient)

    tf.function(update, jit_compile=True, autograph=False).get_concrete_function(gradient)(gradient)


def apply_core(
    isa: str, step: Step, variable: tf.Variable, states: list[tf.Variable], gradient: Gradient
) -> None:
    """Runs the C++ loops for one instruction set. The ops always take the best."""
    arrays = [np.array(v.numpy()) for v in (variable, *states)]
    ids = ids_of(gradient)
    _core.apply(
        step.rule.name,
        arrays[0].reshape(len(arrays[0]), -1),
        [
            a.reshape(len(a), -1) if a.shape == arrays[0].shape and a.dtype == np.float32 else a
            for a in arrays[1:]
        ],
        values_of(gradient).numpy().reshape(-1, arrays[0][0].size),
        None if ids is None else ids.numpy().astype(np.int64),
        hyperparameters=[float(value) for value in step.rule.hyperparameters],
        learning_rate=float(step.learning_rate),
        gradient_scale=step.gradient_scale,
        weight_decay=step.weight_decay,
        l2=step.l2,
        mean=step.duplicates == "mean",
        isa=isa,
        threads=2,
    )
    for target, array in zip((variable, *states), arrays, strict=True):
        target.assign(array)


def back_ends() -> dict[str, Applier]:
    """Returns, by name, each way to apply a rule that this machine has."""
    cores = {f"CPU core, {isa}": partial(apply_core, isa) for isa in INSTRUCTION_SETS}
    cuda = {CUDA_OP: apply_kernel} if library.sees_gpu() and library.cuda_works() else {}
    return {"CPU op": apply_kernel, **cores, "XLA": apply_with_xla, **cuda}


def results(back_end: Applier) -> np.ndarray:
    """Returns the weights and state after a sparse and a dense step of each rule."""
    random = np.random.default_rng(0)
    outputs = []
    for rule, slots in RULES:
        variables = [
            tf.Variable(random.random((ROWS, WIDTH), np.float32)) for _ in range(slots + 1)
        ]
        values = tf.constant(random.normal(0, 0.05, (IDS, WIDTH)), tf.float32)
        ids = tf.constant(random.zipf(1.3, IDS) % ROWS)
        for gradient in (tf.IndexedSlices(values, ids), values[:ROWS]):
            back_end(Step(rule, 0.1, l2=0.01), variables[0], variables[1:], gradient)
        outputs += [variable.numpy() for variable in variables]
    return np.stack(outputs)


def main() -> int:
    """Prints the report, and returns 1 if a back end differs from the portable form."""
    print(f"tf_sparse {importlib.metadata.version('tf_sparse')}")
    print(f"built for:        TensorFlow {installation.served(installation.BUILD)}")
    print(f"running with:     TensorFlow {tf.__version__}, Keras {keras.__version__}")
    print(f"op library:       {installation.LIBRARY}")
    if INSTRUCTION_SETS:
        print(f"instruction set:  {INSTRUCTION_SETS[-1]}")
    cuda = installation.BUILD["cuda"]
    print(f"CUDA kernels:     {f'built with CUDA {cuda}' if cuda else 'not built'}")
    print(f"largest relative difference from the portable form (at most {TOLERANCE:g}):")
    passed = True
    with tf.device("CPU:0"):
        expected = results(apply_portably)
        for name, back_end in back_ends().items():
            with tf.device("GPU:0" if name == CUDA_OP else "CPU:0"):
                actual = results(back_end)
            difference = np.max(np.abs(actual - expected) / (1 + np.abs(expected)))
            agrees = bool(difference <= TOLERANCE)
            print(f"  {name:20}{difference:.1e}  {'ok' if agrees else 'FAILED'}")
            passed &= agrees
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(run() if sys.argv[1:] else main())
