"""Runs the recipes of docs/moving-in.md as the page prints them.

The other library's half runs in the interpreter that TFRA_PYTHON or TORCH_PYTHON names, as under
`make test-peers`. Without that, its recording from fixtures/recipes takes its place.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import recipes
import tensorflow as tf
from sampling import also_in_ci

import tf_sparse

TESTS = Path(__file__).parent
TFRS = "TensorFlow Recommenders"
INTERPRETERS = {
    **dict.fromkeys([TFRS, "TFRA"], "TFRA_PYTHON"),
    **dict.fromkeys(["DGL", "TorchRec"], "TORCH_PYTHON"),
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    found = {}
    for section, variable in INTERPRETERS.items():
        folder = TESTS / "fixtures/recipes"
        if python := os.environ.get(variable):
            folder = tmp_path_factory.mktemp("recorded")
            program = [python, TESTS / "programs/record_recipe.py", section, folder]
            subprocess.run(program, check=True, timeout=600, stdout=sys.stderr)
        with np.load(folder / f"{section.replace(' ', '_')}.npz") as recording:
            found[section] = dict(recording)
    return found


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def moved(section, recording, prefix):
    """Runs our half on the recorded files, and returns its names."""
    assert recording["block"] == recipes.halves(section)[0], "run programs/record_recipe.py again"
    for name, content in recording.items():
        if name.startswith(prefix):
            content.tofile(Path(name).name)
    exec(recipes.halves(section)[1], names := {})
    return names


def layers_in(names):
    return [names[name] for name in ("tower", "users", "pages", "nodes", "bags") if name in names]


def look_up(names, ids):
    if "bags" in names:
        return names["bags"](names["from_jagged"](recipes.JAGGED_KEYS, *ids))
    pairs = zip(layers_in(names), ids, strict=True)
    return tf.concat([layer(tf.constant(part)) for layer, part in pairs], 1)


def all_lookups(section, names):
    return np.stack([look_up(names, ids) for ids, _ in recipes.batches(section)])


@pytest.mark.parametrize("section", INTERPRETERS)
def test_trained_rows_give_the_same_lookups(section, recordings):
    names = moved(section, recordings[section], f"{recipes.OWN}/after/")
    expected = recordings[section][f"{recipes.OWN}/lookups"]
    rounding = 1e-7 if section == "TorchRec" else 0  # of its bags' sums
    np.testing.assert_allclose(all_lookups(section, names), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize(
    ("section", "theirs"),
    [
        (s, name)
        for s, more in recipes.OPTIMIZERS.items()
        for name in [recipes.OWN, *also_in_ci(*more)]
    ],
)
def test_training_goes_on_alike(section, theirs, recordings):
    names = moved(section, recordings[section], f"{theirs}/before/")
    optimizer = names["optimizer"]
    if theirs != recipes.OWN:
        optimizer = eval(f"tf_sparse.{recipes.settings_for(theirs)}", {"tf_sparse": tf_sparse})
        optimizer.learning_rate = recipes.RATE
    before, expected = all_lookups(section, names), recordings[section][f"{theirs}/lookups"]
    weights = [weight for layer in layers_in(names) for weight in layer.trainable_weights]
    for ids, gradient in recipes.batches(section):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(look_up(names, ids) * gradient)
        optimizer.apply(tape.gradient(loss, weights), weights)
    assert np.abs(expected - before).max() > 0.05
    np.testing.assert_allclose(all_lookups(section, names), expected, rtol=0, atol=1e-5)


def test_the_loss_is_that_of_the_retrieval_task(recordings):
    (call,) = re.findall(r"`(keras\.losses\..*?)`", recipes.PAGE)
    queries, candidates = recordings[TFRS][f"{recipes.OWN}/lookups"][:2]
    loss = eval(call, {"keras": keras})(np.arange(len(queries)), queries @ candidates.T)
    np.testing.assert_allclose(loss, recordings[TFRS]["retrieval loss"], rtol=1e-6)


def test_the_files_of_several_ranks_add_up_and_other_keys_read_zeros(recordings):
    users = moved("TFRA", recordings["TFRA"], f"{recipes.OWN}/after/")["users"]
    keys = users.keys()
    rows = users.get_rows(keys)
    np.savez("second.npz", ids=[11], rows=np.ones([1, 8], "float32"))
    users.import_rows("second.npz")
    np.testing.assert_array_equal(users([*keys, 11, 12]), [*rows, [1] * 8, [0] * 8])


def test_the_recipe_for_keras_rs():
    theirs, ours = recipes.halves("keras-rs")
    setup, dump = theirs.split(recipes.TRAINING)
    exec(setup, names := {})
    ids = {"user": np.array([0, 99]), "history": np.array([[0, 1, 2], [49, 7, 3]])}

    def train(layer, optimizer):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.sin(rows)) for rows in layer(ids).values())
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    train(names["old"], keras.optimizers.SGD(0.5))
    exec(dump + ours, names)
    for _ in range(3):
        expected, found = names["old"](ids), names["layer"](ids)
        for name in ids:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-6)
        train(names["old"], names["optimizer"])
        train(names["layer"], tf_sparse.SparseSGD(9.0))  # which the tables' optimizer overrules
