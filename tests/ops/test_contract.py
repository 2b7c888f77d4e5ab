"""Every rule on every back end, against the float64 reference."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from helpers import OPTIMIZERS, as_gradient, stepper
from reference import Reference
from sampling import EVERY_CASE

from tf_sparse.__main__ import apply_core
from tf_sparse.ops import _core, library
from tf_sparse.ops.apply import apply_kernel, apply_portably
from tf_sparse.step import update

RULES = {
    "adam": ("adam", {}),
    "amsgrad": ("adam", {"amsgrad": True, "beta_2": 0.9, "weight_decay": 0.1}),
    "adam_per_row": ("adam", {"bias_correction": "per_row", "duplicates": "mean", "epsilon": 1e-5}),
    "amsgrad_per_row": ("adam", {"bias_correction": "per_row", "amsgrad": True, "beta_1": 0.0}),
    "adagrad": ("adagrad", {"initial_accumulator_value": 0.0, "loss_scale_factor": 4.0}),
    "adagrad_outside": (
        "adagrad",
        {"initial_accumulator_value": 0.0, "epsilon_inside_sqrt": False},
    ),
    "adagrad_l2": ("adagrad", {"l2": 0.1}),
    "adagrad_row_wise": (
        "adagrad",
        {"row_wise": True, "initial_accumulator_value": 0.0, "l2": 0.1, "duplicates": "mean"},
    ),
    "ftrl": (
        "ftrl",
        {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1, "beta": 0.5},
    ),
    "ftrl_power": (
        "ftrl",
        {"learning_rate_power": -0.7, "l2_shrinkage_regularization_strength": 0.1},
    ),
    "sgd": ("sgd", {"l2": 0.1, "weight_decay": 0.3}),
    "momentum": ("sgd", {"momentum": 0.9, "duplicates": "mean"}),
    "nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}),
}
BACK_ENDS = {
    "op": (apply_kernel, "graph"),
    "portable": (apply_portably, "graph"),
    "xla": (apply_portably, "xla"),
    **{isa: (partial(apply_core, isa), "eager") for isa in _core.instruction_sets()},
}
if library.sees_gpu():
    BACK_ENDS |= {f"{name} on a GPU": BACK_ENDS[name] for name in ("op", "portable", "xla")}
    if not library.cuda_works():
        del BACK_ENDS["op on a GPU"]
# Each side of every vector width and of the prefetch limit.
WIDTHS = [1, 3, 4, 7, 8, 15, 16, 17, 24, 50, 64, 385, 769]
ROWS, IDS, STEPS, RATE = 19, 24, 25 if EVERY_CASE else 10, 2.0**-5

every_rule = pytest.mark.parametrize("rule", RULES)
every_back_end = pytest.mark.parametrize("back_end", BACK_ENDS)
in_tensorflow = pytest.mark.parametrize(
    "back_end", [name for name, (_, mode) in BACK_ENDS.items() if mode != "eager"]
)


@pytest.fixture(autouse=True)
def device(request):
    with tf.device("GPU:0" if "on a GPU" in request.node.name else "CPU:0"):
        yield


def sparse_gradient(random, shape):
    """Magnitudes from 2^-27 to 1, so that the place of epsilon shows. The last row is never hit.

    Each row's values are small multiples of one power of two. Their sum is then exact, and an
    adaptive rule cannot turn the rounding of a sum near zero into a whole step.
    """
    ids = random.zipf(1.2, IDS) % (shape[0] - 1)
    values = random.integers(-16, 17, (IDS, *shape[1:])) / 16
    return ids, (values.T * 2.0 ** -(ids * 11 % 28)).T


def dense_gradient(random, shape):
    return (random.normal(size=shape) * 10.0 ** random.integers(-8, 1, shape)).astype(np.float32)


def check(monkeypatch, rule, back_end, shapes, draw, dtype=tf.float32, tolerance=5e-6, steps=STEPS):
    kind, options = RULES[rule]
    function, mode = BACK_ENDS[back_end]
    monkeypatch.setattr(update, "apply", function)
    random = np.random.default_rng(0)
    variables = [tf.Variable(tf.constant(random.uniform(-1, 1, shape), dtype)) for shape in shapes]
    before = [variable.numpy() for variable in variables]
    reference = Reference(kind, before, RATE, **options)
    step = stepper(OPTIMIZERS[kind](RATE, **options), variables, mode)
    for _ in range(steps):
        gradients = [draw(random, shape) for shape in shapes]
        reference.apply(gradients)
        step([as_gradient(g, tf.float64 if dtype == tf.float64 else tf.float32) for g in gradients])
    for variable, start, expected in zip(variables, before, reference.weights, strict=True):
        actual = np.asarray(variable.numpy(), np.float64)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        if draw is sparse_gradient:
            np.testing.assert_array_equal(variable.numpy()[-1], start[-1])


def has_kernel(back_end):
    """The portable form has no code that depends on a size, and is slow to trace and to compile."""
    return BACK_ENDS[back_end][0] is not apply_portably


@every_rule
@every_back_end
@pytest.mark.sampled(back_end=["op", "op on a GPU", "portable"])
def test_slices(monkeypatch, rule, back_end):
    few = [1, 50, 769] if EVERY_CASE else [] if "xla" in back_end else [1]
    widths = WIDTHS if has_kernel(back_end) else few
    shapes = [(ROWS,), (ROWS, 3, 5), *((ROWS, width) for width in widths)]
    check(monkeypatch, rule, back_end, shapes, sparse_gradient)


@every_rule
@every_back_end
@pytest.mark.sampled(back_end=["op", "op on a GPU"])
def test_dense_gradients(monkeypatch, rule, back_end):
    shapes = [(37,), (2, 3, 4, 5)]
    if has_kernel(back_end) or EVERY_CASE:
        shapes += [(1,), (5, 769), (2300, 61)]  # the last is several tasks
    check(monkeypatch, rule, back_end, shapes, dense_gradient, steps=12)


@every_rule
@pytest.mark.parametrize("back_end", ["op", "portable"])
def test_scalar_variable(monkeypatch, rule, back_end):
    check(monkeypatch, rule, back_end, [()], dense_gradient)


@every_rule
def test_float64_keeps_its_precision(monkeypatch, rule):
    check(monkeypatch, rule, "portable", [(ROWS, 5)], sparse_gradient, tf.float64, 1e-12)


@in_tensorflow
@pytest.mark.parametrize("rule", ["adam", "adagrad_row_wise"])
@pytest.mark.parametrize(("dtype", "bits"), [(tf.float16, 10), (tf.bfloat16, 7)])
@pytest.mark.sampled(back_end=["op", "op on a GPU"])
def test_half_precision_only_rounds_the_weights(monkeypatch, back_end, rule, dtype, bits):
    """Each step ends on one of the two values next to the exact result."""
    (kind, options), (function, mode) = RULES[rule], BACK_ENDS[back_end]
    monkeypatch.setattr(update, "apply", function)
    random = np.random.default_rng(0)
    shapes = [(ROWS, 5), (ROWS, 769), (3, 21)]
    variables = [tf.Variable(tf.constant(random.uniform(-1, 1, shape), dtype)) for shape in shapes]
    reference = Reference(kind, variables, RATE, **options)
    step = stepper(OPTIMIZERS[kind](RATE, **options), variables, mode)
    for _ in range(6):
        gradients = [sparse_gradient(random, s) for s in shapes[:2]]
        gradients.append(dense_gradient(random, shapes[2]))
        reference.apply(gradients)
        step([as_gradient(g) for g in gradients])
        for variable, exact in zip(variables, reference.weights, strict=True):
            spacing = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(exact), 2.0**-14))) - bits)
            actual = variable.numpy().astype(np.float64)
            assert np.all(np.abs(actual - exact) <= spacing + 1e-6)
            exact[...] = actual


@in_tensorflow
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(tf.bfloat16, 1.5, 2.0**-7), (tf.float16, -1.5, 2.0**-10), (tf.float16, 2.0**-20, 2.0**-24)],
)
@pytest.mark.sampled(back_end=["op", "op on a GPU", "portable"])
def test_updates_far_below_the_spacing_add_up(monkeypatch, back_end, dtype, start, spacing):
    function, mode = BACK_ENDS[back_end]
    monkeypatch.setattr(update, "apply", function)
    table = tf.Variable(tf.fill([200, 200], tf.constant(start, dtype)))
    step = stepper(OPTIMIZERS["sgd"](spacing / 50), [table], mode)
    for _ in range(50):
        step([as_gradient((np.arange(200), np.ones((200, 200))))])
    moved = (start - table.numpy().astype(np.float64)) / spacing
    # Binomial, if steps, rows and columns are independent. The bounds are five standard errors.
    assert abs(moved.mean() - 1) < 0.025 and abs(moved.var() - 0.98) < 0.045
    assert max(np.abs(moved.mean(axis) - 1).max() for axis in (0, 1)) < 0.35


@every_back_end
@pytest.mark.parametrize("rule", ["sgd", "momentum"])
def test_hot_ids_and_many_tasks(monkeypatch, rule, back_end):
    def draw(random, shape):
        return random.zipf(1.1, 40_000) % shape[0], random.normal(
            0, 0.1, (40_000, shape[1])
        ).astype("float32")

    check(monkeypatch, rule, back_end, [(5000, 9)], draw, steps=2)
