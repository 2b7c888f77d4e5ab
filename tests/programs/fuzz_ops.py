"""Calls every op with valid inputs that are then damaged: `fuzz_ops.py SEED CALLS`.

An op must return or raise, within a cap on memory. One that raises must have written nothing.
"""

import collections
import contextlib
import json
import random
import resource
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_sparse.ops.library import kernels

ROWS, WIDTH = 7, 3
SPARE_BYTES = 1 << 30
INTEGERS = [0, 1, -1, 2, ROWS, 255, 2**20, 2**31 - 1, -(2**31), 2**32, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e38, np.inf, np.nan]
# Those of tensors without elements, whose other dimensions may be anything.
EMPTY_SHAPES = [(0,), (0, WIDTH), (4, 0), (0, 2**40), (0, 2**40, 2**40), (2**31, 0), (2**40, 0)]
WORDS = ["sgd", "adam_per_row", "adagrad_row_wise", "dense", "ragged", "sparse", "none", "mean", ""]
# For each rule: its states, where None has the variable's shape, and its hyperparameters.
RULES = {
    "sgd": ([], 0),
    "nesterov": ([None], 1),
    "ftrl_power": ([None, None], 5),
    "adagrad_row_wise": ([tf.float32], 2),
    "amsgrad_per_row": ([None, None, None, tf.int64], 4),
}


def ones(*shape):
    return np.ones(shape, "float32")


def some_ids():
    return np.array([3, 0, 3, ROWS - 1], random.choice(["int32", "int64"]))


def table(dtype=None):
    return tf.Variable(tf.ones([ROWS, WIDTH], dtype or random.choice(["float32", "bfloat16"])))


def step():
    rule = random.choice(sorted(RULES))
    states, count = RULES[rule]
    variable = table()
    return {
        "variable": variable,
        "states": [tf.Variable(tf.ones([ROWS], s)) if s else table("float32") for s in states],
        **dict.fromkeys(["learning_rate", "gradient_scale", "weight_decay", "l2"], np.array(0.5)),
        "hyperparameters": [np.array(0.5)] * count,
        "rounding": [np.arange(4)] * (variable.dtype != tf.float32),
        "rule": rule,
        "counted_rows": [0, 2, 2, ROWS],
    }


def picked(name):
    picks = np.array([0, 2, 2, 1], "int32")
    matrices = [ones(2, WIDTH), ones(1, 1, WIDTH)]
    return {name: matrices, "ids": some_ids(), "picks": picks, "scales": ones(4)}


def bags():
    numbers = np.array([0, 0, 2, 3], "int32")
    shapes = {"shapes": np.array([2, 1, 2]), "ranks": [1, 2], "num_outputs": 2}
    return {"rows": some_ids(), "bags": numbers, "scales": ones(4), **shapes}


def scores():
    return {"rows": some_ids(), "picks": np.array([0, 0, 2, 1], "int32"), "queries": ones(3, WIDTH)}


def columns():
    """Three features that are columns of one matrix."""
    ids = np.resize(some_ids(), (4, 3))
    dense = {"ids": [ids], "layouts": [], "weights": [], "weighted": [False] * 3}
    return {**features(), **dense, "forms": ["dense"] * 3, "columns": [2, 0, 1]}


def features():
    splits, indices = np.array([0, 1, 1, 4]), np.array([[0, 0], [0, 1], [2, 0], [2, 1]])
    key_words = random.choice([0, 0, 1, 2])
    last = np.array([b"a", b"", b"bc", b"a"], object) if key_words else some_ids()
    return {
        "key_words": key_words,
        "ids": [some_ids().reshape(2, 2), some_ids(), last],
        "layouts": [splits, splits, indices, np.array([3, 2])],
        "weights": [ones(4)],
        "labels": [""] * 3,
        "forms": ["dense", "ragged", "sparse"],
        "combiners": random.choices(["sum", "mean", "sqrtn"], k=3),
        "table_rows": [ROWS] * 3,
        "first_rows": [0, ROWS, ROWS],
        "weighted": [False, True, False],
        "drops_zero": random.choices([False, True], k=3),
        "drops_outside": random.choices([False, True], k=3),
        "raises": random.choice([False, True]),
        "joins": [False, False, flag()],
    }


def keys():
    """For the first table, or for both."""
    pairs = np.array([[3, 0], [-1, 1], [3, 0], [2**63 - 1, 1]])
    return random.choice([pairs[:, 0].copy(), pairs.view("complex128")[:, 0]])


def index_arguments():
    rules = np.array([[0, 4, 1, 0, 0, 1, 0, 1], [4, 3, 2, 3, 1, 3, 1, 1]])
    return {"variable": table(), "rules": rules, "parameters": ones(2, 2)}


def indexed(**arguments):
    """Both tables hold a key, and all the rows are still ones."""
    variable, rules, parameters = index_arguments().values()
    kernels.tf_sparse_create_index(variable.handle, rules, parameters)
    for number in (0, 1):
        kernels.tf_sparse_clear_keys(variable.handle, [3, 0, 5, 0, 0, 0], number)
        kernels.tf_sparse_include_keys(variable.handle, [8], number, False)
    variable.assign(tf.ones_like(variable))
    return {"variable": variable, **arguments}


def one_table(**arguments):
    return indexed(table=random.choice([0, 1]), **arguments)


def flag():
    return random.choice([False, True])


def read_keys():
    arguments = indexed(ids=keys(), training=np.array(flag()), marks=flag())
    return {**arguments, "dtype": arguments["variable"].dtype}


def ends():
    """For both tables, or for each."""
    return np.array(random.choice([flag(), [flag(), flag()]]))


def search(**arguments):
    """Among a table's keys, or a run of rows."""
    where = random.choice([one_table, lambda: {"variable": table(), "run": [1, 5, 2, 3]}])()
    excluded, metric = np.array([[1, 8], [0, 5]]), random.choice(["dot", "cosine", "l2"])
    return {**where, "queries": ones(2, WIDTH), "excluded": excluded, "metric": metric, **arguments}


RETRIEVAL_CALLS = {
    "nearest": lambda: search(k=np.array(3)),
    "compare": lambda: search(labels=np.array([8, 5]), label_rows=ones(2, WIDTH)),
    "draw_keys": lambda: one_table(uniforms=np.array([0, 0.5]), power=np.array(0.5)),
    "note_drawn": lambda: {"ids": keys(), "stack": 0},
    "occurrences": lambda: {"ids": keys(), "stack": 0},
    "offer_strings": lambda: one_table(
        keys=np.array([8, 9]), strings=np.array([b"a", b"bc"], object), only_held=flag()
    ),
    "read_strings": lambda: one_table(keys=np.array([8, 9])),
}
KEY_CALLS = {
    "reserve": lambda: {"shape": np.array([ROWS, WIDTH]), "dtype": tf.float32},
    "unique_keys": lambda: {"ids": keys()},
    "key_owners": lambda: {"ids": keys(), "first_shards": [0, 1], "shard_counts": [3, 1]},
    "create_index": index_arguments,
    "attach_state": lambda: indexed(state=table("float32"), value=np.array(0.5)),
    "read_keys": read_keys,
    "find_keys": lambda: indexed(ids=keys()),
    "excess_keys": lambda: indexed(ids=keys(), occurrences=[np.arange(4)] * flag(), counts=flag()),
    "admit_keys": lambda: indexed(ids=keys(), occurrences=np.arange(4), ends=ends()),
    "clear_keys": lambda: one_table(ledger=np.array([2, 1, 9, 3, 2, 1])),
    "key_ledger": one_table,
    "list_keys": lambda: one_table(
        first_place=np.array(0), count=np.array(2), strides=[np.array(2)] * flag(), waiting=flag()
    ),
    "age_keys": lambda: one_table(updates=np.array(2), date=np.array(5)),
    "restore_keys": lambda: one_table(records=np.arange(16).reshape(4, 4) % 5, waiting=flag()),
    "include_keys": lambda: one_table(keys=np.array([4, 8, 4, -1]), only_check=flag()),
    "drop_keys": lambda: one_table(keys=np.array([8, 9])),
}
VALID_CALLS = {
    **KEY_CALLS,
    **RETRIEVAL_CALLS,
    "apply_rows": lambda: {**step(), "gradient": ones(4, WIDTH), "ids": some_ids()},
    "apply_dense": lambda: {**step(), "gradient": ones(ROWS, WIDTH)},
    "apply_spread": lambda: {**step(), **picked("gradients")},
    "deduplicate": lambda: {"ids": some_ids(), "values": ones(4, WIDTH), "rows": np.array(ROWS)},
    "deduplicate_spread": lambda: {**picked("gradients"), "rows": np.array(ROWS)},
    "unique": lambda: {"ids": some_ids().astype("int64")},
    "spread": lambda: {**picked("matrices"), "table_rows": ROWS},
    "pack_bags": lambda: random.choice([features, columns])(),
    "score_variable": lambda: {
        "variable": table("float32"),
        "others": [table("float32")] * flag(),
        **scores(),
    },
    "score": lambda: {"matrices": [ones(3, WIDTH), ones(ROWS - 3, WIDTH)], **scores()},
    "pool_variable": lambda: {
        "variable": table("float32"),
        "others": [table("float32")] * flag(),
        **bags(),
    },
    "pool": lambda: {"matrices": [ones(3, WIDTH), ones(ROWS - 3, WIDTH)], **bags()},
    "write_rows": lambda: {
        "variable": table("float32"),
        "ids": np.array([3, 0, ROWS, 5]),
        "values": random.choice([ones(4, WIDTH), ones()]),
    },
    "watch_traffic": lambda: {"by_row": np.array(flag())},
    "read_traffic": lambda: {"variable": table(), "first_row": np.array(1), "count": np.array(2)},
    "use_huge_pages": lambda: {"variable": table()},
}
# These take no tensor that could be damaged. tables/test_turns.py has the last two.
WITHOUT_INPUTS = {"cuda_problem", "take_turn", "end_turn"}


def damaged(value):
    if isinstance(value, list):
        value, place = list(value), random.randrange(len(value) or 1)
        if value and random.random() < 0.8:
            value[place] = damaged(value[place])
            return value
        return random.choice([value[1:], value + value[:1], value[::-1]])
    if isinstance(value, tf.Variable):
        shape = random.choice([(), (ROWS,), (ROWS, WIDTH), (2, WIDTH), (0, WIDTH), (ROWS, 0, 2)])
        if random.random() < 0.3:  # any index stays with it
            with contextlib.suppress(tf.errors.OpError):
                tf.raw_ops.AssignVariableOp(
                    resource=value.handle, value=tf.ones(shape, value.dtype)
                )
            return value
        return tf.Variable(tf.ones(shape, random.choice([value.dtype, "float16", "int64"])))
    if isinstance(value, np.ndarray):
        return damaged_array(value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([n for n in INTEGERS if not 255 < n < 2**31])
    return random.choice(WORDS) if isinstance(value, str) else value


def damaged_array(array):
    chance = random.random()
    if chance < 0.55 and array.size and array.dtype.kind == "c":
        words = array.flatten().view("int64")
        words.flat[random.randrange(words.size)] = random.choice(INTEGERS)
        return words.view("complex128").reshape(array.shape)
    if chance < 0.55 and array.size and array.dtype.kind != "O":
        array = array.copy()
        extreme = random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
        array.flat[random.randrange(array.size)] = np.array(extreme).astype(array.dtype)
        return array
    if chance < 0.7:
        shape = tf.constant(random.choice(EMPTY_SHAPES), tf.int64)
        return tf.reshape(tf.zeros([0], tf.as_dtype(array.dtype)), shape)
    flat = array.ravel()
    shapes = [flat[1:], flat[::-1], np.tile(flat, 2), array[None], array[..., None], array.T]
    return random.choice([*shapes, np.zeros((), array.dtype)])


def call(name, arguments, traced):
    def as_input(value):
        if isinstance(value, np.ndarray):
            return tf.constant(value)
        return value.handle if isinstance(value, tf.Variable) else value

    def run():
        op = getattr(kernels, f"tf_sparse_{name}")
        result = op(**tf.nest.map_structure(as_input, arguments))
        return None if isinstance(result, tf.Operation) else result

    (tf.function(run, autograph=False) if traced else run)()


def keys_of(variable):
    with contextlib.suppress(tf.errors.OpError):
        return [kernels.tf_sparse_key_ledger(variable.handle, t).numpy().tolist() for t in (0, 1)]


def outcome(name, arguments, traced):
    variables = [value for value in tf.nest.flatten(arguments) if isinstance(value, tf.Variable)]
    before = list(map(keys_of, variables)) if name in KEY_CALLS else []
    try:
        call(name, arguments, traced)
    except (tf.errors.OpError, ValueError, TypeError):
        assert not before or before == list(map(keys_of, variables)), "changed keys, then raised"
        assert all(np.all(variable.numpy() == 1) for variable in variables), "wrote, then raised"
        return "refused"
    return "accepted"


def main(seed, calls):
    ops = {
        name.removeprefix("tf_sparse_") for name in vars(kernels) if name.startswith("tf_sparse")
    }
    assert {op for op in ops if not op.endswith("_fallback")} == {*VALID_CALLS, *WITHOUT_INPUTS}
    random.seed(seed)
    for name, valid in VALID_CALLS.items():  # this also starts the threads, which take memory
        call(name, valid(), traced=False)
        call(name, valid(), traced=True)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (cap + SPARE_BYTES, cap + SPARE_BYTES))

    counts = {name: collections.Counter() for name in VALID_CALLS}
    for number in range(calls):
        name = random.choice(sorted(VALID_CALLS))
        arguments = VALID_CALLS[name]()
        inputs = sorted(set(arguments) - {"num_outputs"})  # TensorFlow would make that many
        for key in random.choices(inputs, k=random.choice([1, 1, 2, 3])):
            arguments[key] = damaged(arguments[key])
        print("call", number, name, flush=True)  # in case it is the last
        counts[name][outcome(name, arguments, traced=number % 8 == 0)] += 1
    print("COUNTS", json.dumps(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
