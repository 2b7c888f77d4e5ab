"""Draws a combination of tables and an optimizer, and builds what plain_model.py describes."""

import contextlib
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from helpers import OPTIMIZERS, mirrored
from plain_model import MAX_NORM, ROWS, Batch, TableSpec

import tf_sparse

# What a dynamic table calls each id. Padding stays 0.
KEYS = np.array([0, -1, 2**63 - 1, -(2**63), *(np.arange(1, ROWS - 3) * 7**20)])
SHAPE = 4, 3  # of a feature's ids
RULE_OPTIONS = {
    "adam": [{}, {"amsgrad": True}, {"bias_correction": "per_row"}],
    "adagrad": [{}, {"row_wise": True}, {"epsilon_inside_sqrt": False}],
    "ftrl": [{}, {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}],
    "sgd": [{}, {"momentum": 0.5}, {"momentum": 0.5, "nesterov": True}],
}
CONSTRAINTS = {
    "non_neg": keras.constraints.NonNeg(),
    "rows": keras.constraints.MaxNorm(MAX_NORM, axis=1),
    "columns": keras.constraints.MaxNorm(MAX_NORM),
}


class Combination(NamedTuple):
    specs: list[TableSpec]
    collected: bool  # whether the tables are one collection
    traced: bool
    kind: str
    rate: float
    options: dict


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def exact_rows(random, count, width):
    """Every dtype holds these exactly."""
    return random.integers(-32, 33, (count, width)) / 64


def draw(random, traced):
    specs = []
    for name in ("first", "second", "third")[: random.integers(2, 4)]:
        # Tables that are alike share a stack.
        like = specs[-1] if specs and random.random() < 0.5 else None
        dynamic = like.dynamic if like else random.random() < 0.6
        width = like.width if like else pick(random, 2, 3)
        dtype = like.dtype if like else pick(random, *["float32"] * 8, "float16", "bfloat16")
        constraint = pick(random, *[None] * 9, "non_neg", "non_neg", "rows", "rows", "columns")
        combiner = pick(random, None, None, "sum", "mean", "sqrtn")
        given = exact_rows(random, ROWS, width) if not dynamic and random.random() < 0.5 else None
        bags = combiner, combiner is not None and random.random() < 0.5
        rules = (pick(random, 1, 2, 3), pick(random, None, 2, 3)) if dynamic else (1, None)
        storage = like.constraint if like else constraint, dtype
        start = pick(random, 0.25, 0.125)
        specs.append(TableSpec(name, dynamic, width, start, given, *bags, *storage, *rules))
    kind = pick(random, *RULE_OPTIONS)
    options = dict(pick(random, *RULE_OPTIONS[kind]))
    averages = [{"use_ema": True, "ema_momentum": 0.75}]
    if all(spec.dtype == "float32" for spec in specs):  # or two roundings would hide in one step
        averages.append({**averages[0], "ema_overwrite_frequency": 3})
    for choices in (
        [{"clipvalue": 0.3}, {"clipnorm": 0.8}, {"global_clipnorm": 1.5}],
        [{"weight_decay": 0.1}, {"l2": 0.05}],
        averages,
        [{"gradient_accumulation_steps": 2}],
        [{"duplicates": "mean"}],
    ):
        options |= pick(random, *choices) if random.random() < 0.35 else {}
    rate = 0.02 if kind == "sgd" else 0.1
    return Combination(specs, random.random() < 0.6, traced, kind, rate, options)


def draw_batch(random, spec, limit=ROWS):
    ids = random.integers(random.integers(3, limit + 1), size=SHAPE)
    shape = (SHAPE[0], spec.width) if spec.combiner else (*SHAPE, spec.width)
    return Batch(ids, random.uniform(0.5, 1.5, SHAPE), random.normal(size=shape))


class Gain(keras.layers.Layer):
    def build(self, _):
        self.gain = self.add_weight((1,), "ones", name="gain")

    def call(self, rows):
        return rows * self.gain


class Product:
    """A combination's model, under a sharding that it draws."""

    def __init__(self, combination, random):
        self.combination, self.specs = combination, combination.specs
        self.strategy = mirrored(2) if random.random() < 0.2 else None
        self._steps = {}
        with self.strategy.scope() if self.strategy else contextlib.nullcontext():
            options = {spec.name: self._options(spec, random) for spec in self.specs}
            self.gain, self.layers = Gain(name="gain"), {}
            for spec in self.specs:
                fixed, dynamic = tf_sparse.Table, tf_sparse.DynamicTable
                if not combination.collected:
                    fixed, dynamic = tf_sparse.DistEmbedding, tf_sparse.DynamicEmbedding
                    options[spec.name]["name"] = f"{spec.name}_table"
                kind, size = (dynamic, 4 * ROWS) if spec.dynamic else (fixed, ROWS)
                self.layers[spec.name] = kind(size, spec.width, **options[spec.name])
            if combination.collected:
                self.collection = tf_sparse.DistEmbeddingCollection(self.layers, name="tables")
            inputs = {name: keras.Input(SHAPE[1:], dtype="int64", name=name) for name in options}
            outputs = {name: self.gain(rows) for name, rows in self._look_up(inputs, {}).items()}
            self.model = keras.Model(inputs, outputs, name="drawn")
            self.optimizer = OPTIMIZERS[combination.kind](combination.rate, **combination.options)
            self.model.compile(self.optimizer)
            self.optimizer.build(self.model.trainable_weights)

    def _options(self, spec, random):
        options = {
            "embeddings_initializer": keras.initializers.Constant(spec.start),
            "embeddings_constraint": CONSTRAINTS.get(spec.constraint),
            "combiner": spec.combiner,
            "mask_zero": spec.mask_zero,
            "table_dtype": spec.dtype,
            "num_shards": pick(random, None, None, 2, 3),
        }
        if spec.dynamic:
            return {**options, "min_count": spec.min_count, "ttl": spec.ttl}
        partition = pick(random, "mod", "range") if options["num_shards"] else "mod"
        tracks = random.random() < 0.7
        return {**options, "weights": spec.given, "partition": partition, "track_changes": tracks}

    def _look_up(self, ids, weights):
        if self.combination.collected:
            return self.collection(ids, weights or None)
        return {name: self.layers[name](ids[name], weights.get(name)) for name in ids}

    def ids(self, table, ids):
        return KEYS[ids] if self.specs[table].dynamic else np.asarray(ids, np.int64)

    def call(self, method, table, *arguments):
        name = self.specs[table].name
        if self.combination.collected:
            return getattr(self.collection, method)(name, *arguments)
        return getattr(self.layers[name], method)(*arguments)

    def rows(self, table):
        return self.call("get_rows", table, self.ids(table, np.arange(ROWS))).astype(np.float64)

    def step(self, batches, used):
        """Looks up every batch's ids, of which the loss takes only those of the `used` tables."""
        tensors = {
            table: [tf.constant(self.ids(table, ids)), *(np.float32(part) for part in others)]
            for table, (ids, *others) in batches.items()
        }
        if (form := (tuple(batches), tuple(used))) not in self._steps:
            run = self.strategy.run if self.strategy else lambda step, arguments: step(*arguments)

            def step(tensors):
                run(self._step_of_replica, (tensors, tuple(used)))

            traced = self.combination.traced
            self._steps[form] = tf.function(step, autograph=False) if traced else step
        self._steps[form](tf.nest.map_structure(tf.convert_to_tensor, tensors))

    @tf.autograph.experimental.do_not_convert
    def _step_of_replica(self, tensors, used):
        context = tf.distribute.get_replica_context()
        share = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
        ids, weights, targets = {}, {}, {}
        for table, parts in tensors.items():
            name = self.specs[table].name
            ids[name], weights[name], targets[name] = (part[share] for part in parts)
            if self.specs[table].combiner is None:
                del weights[name]
        with tf.GradientTape() as tape:
            rows = self._look_up(ids, weights)
            names = [self.specs[table].name for table in used]
            loss = sum(tf.nn.l2_loss(self.gain(rows[name]) - targets[name]) for name in names)
        variables = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, variables), variables)
