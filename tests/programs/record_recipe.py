"""Runs the first half of a recipe of docs/moving-in.md in the real library, and records it.

    PYTHONPATH=tests/support .venv-tfra/bin/python tests/programs/record_recipe.py \\
        TFRA tests/fixtures/recipes

For each optimizer, the recording has the files that the recipe writes before and after some steps,
and the lookups after them. `make test-peers` installs the libraries.
"""

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import recipes

os.environ.update(TF_USE_LEGACY_KERAS="1", DGLBACKEND="pytorch")


class OnTensorFlow:
    def __init__(self, section, setup, optimizer):
        import tensorflow as tf

        tf.keras.utils.set_random_seed(0)
        self.tf, names = tf, {}
        # TFRA would give a layer the rows and the optimizer state of an earlier one of its name.
        with tf.compat.v1.variable_scope(None, "run"):
            exec(setup, names)
        self.names = names
        self.layers = [names["users"], names["pages"]] if section == "TFRA" else [names["tower"]]
        wrap = names["de"].DynamicEmbeddingOptimizer if section == "TFRA" else lambda plain: plain
        if section == "TFRA":  # which holds no key until it is trained
            self.optimizer = wrap(tf.keras.optimizers.legacy.SGD(0.01))
            for batch in recipes.batches(section):
                self.step(*batch)
        is_own = optimizer == recipes.OWN
        self.optimizer = names["optimizer"] if is_own else wrap(eval(optimizer)(recipes.RATE))

    def look_up(self, ids):
        pairs = zip(self.layers, ids, strict=True)
        return self.tf.concat([layer(self.tf.constant(part)) for layer, part in pairs], 1)

    def step(self, ids, gradient):
        with self.tf.GradientTape() as tape:
            loss = self.tf.reduce_sum(self.look_up(ids) * gradient)
        weights = [weight for layer in self.layers for weight in layer.trainable_variables]
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    def rows(self, ids):
        return self.look_up(ids).numpy()


class OnTorch:
    def __init__(self, section, setup, optimizer):
        import torch

        torch.manual_seed(0)
        self.torch, names = torch, {"torch": torch}
        exec(setup, names)
        self.names, self.optimizer = names, names["optimizer"]
        if optimizer != recipes.OWN:
            weights = [names["nodes"]] if section == "DGL" else names["bags"].parameters()
            self.optimizer = eval(optimizer, names)(weights, lr=recipes.RATE)

    def look_up(self, ids):
        parts = list(map(self.torch.from_numpy, ids))
        if "nodes" in self.names:
            return self.names["nodes"](*parts)
        jagged = self.names["torchrec"].KeyedJaggedTensor.from_lengths_sync
        return self.names["bags"](jagged(recipes.JAGGED_KEYS, *parts)).values()

    def step(self, ids, gradient):
        self.optimizer.zero_grad()
        (self.look_up(ids) * self.torch.from_numpy(gradient)).sum().backward()
        self.optimizer.step()

    def rows(self, ids):
        with self.torch.no_grad():
            return self.look_up(ids).numpy()


def files_of(code, names, prefix):
    """Returns the bytes of each file that the code writes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(code, names)
        return {f"{prefix}/{path}": np.fromfile(path, "uint8") for path in Path().iterdir()}


def record(section):
    block = recipes.halves(section)[0]
    setup, dump = block.split(recipes.TRAINING)
    recording, batches = {"block": block}, recipes.batches(section)
    for optimizer in [recipes.OWN, *recipes.OPTIMIZERS[section]]:
        peer = (OnTensorFlow if "tensorflow" in setup else OnTorch)(section, setup, optimizer)
        recording |= files_of(dump, peer.names, f"{optimizer}/before")
        for batch in batches:
            peer.step(*batch)
        recording |= files_of(dump, peer.names, f"{optimizer}/after")
        recording[f"{optimizer}/lookups"] = np.stack([peer.rows(ids) for ids, _ in batches])
        del peer
        gc.collect()  # DGL refuses a name that a live table has
    if section == "TensorFlow Recommenders":
        import tensorflow_recommenders as tfrs

        queries, candidates = recording[f"{recipes.OWN}/lookups"][:2]
        recording["retrieval loss"] = tfrs.tasks.Retrieval()(queries, candidates).numpy()
    return recording


if __name__ == "__main__":
    section, folder = sys.argv[1:]
    np.savez_compressed(Path(folder, section.replace(" ", "_")), **record(section))
