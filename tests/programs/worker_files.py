"""Scenarios of worker.py that write and read checkpoints and exports."""

import os

import collection_twins
import dynamic_twins
import exported
import keras
import key_reference
import numpy as np
import tensorflow as tf
import twins
from worker_setup import FOLDER, STRATEGY, failure

import tf_sparse


def files(case):
    """Goes on for one epoch from the test's checkpoint, and leaves another and an export."""
    model = twins.build(case, STRATEGY)
    found = {"damaged": failure(tf_sparse.load_checkpoint, model, FOLDER / "damaged")}
    found["after damaged"] = model.get_layer("main").get_table()
    tf_sparse.load_checkpoint(model, FOLDER / "checkpoint")
    twins.fit(model, case, 1)
    tf_sparse.save_checkpoint(model, FOLDER / "checkpoint")
    with STRATEGY.scope():
        tf_sparse.export(model, FOLDER / "export")
    unshared = FOLDER / f"unshared{os.getpid()}"
    found["refusals"] = [
        failure(model.save, f"{unshared}.keras"),
        failure(model.save_weights, f"{unshared}.weights.h5"),
        failure(tf.train.Checkpoint(model).write, unshared),
        failure(model.export, unshared),
        failure(tf.saved_model.save, model, unshared),
    ]
    found["unshared"] = failure(tf_sparse.save_checkpoint, model, unshared)
    model.load_weights(FOLDER / "whole.weights.h5")
    found["loaded"] = model.get_layer("main").get_table()
    model.get_layer("main").set_table(found["loaded"] * 2)
    found["doubled"] = model.get_layer("main").get_table()
    return found


def many_tables_in_files(case):
    """Goes on from the test's checkpoint, refuses bad input, and leaves another and an export."""
    model = collection_twins.build(case, STRATEGY)
    tf_sparse.load_checkpoint(model, FOLDER / "tables")
    collection_twins.fit(model, 1)
    error = failure(collection_twins.fit, model, 1, bad=True)
    tf_sparse.save_checkpoint(model, FOLDER / "tables")
    tf_sparse.export(model, FOLDER / "tables_export")
    return error


def dynamic_files(_):
    """Goes on from the test's checkpoint, refuses a batch, and leaves another and an export."""
    model = dynamic_twins.churning(STRATEGY)
    tf_sparse.load_checkpoint(model, FOLDER / "dynamic")
    dynamic_twins.train_on(model, 1)
    crowd = np.array([key for key in range(200) if key_reference.owner(key, 2)])
    crowd, ones = np.stack([crowd, crowd, crowd, 0 * crowd], 1), np.ones((len(crowd), 4), "float32")
    errors = [
        failure(model.fit, crowd, ones[:, :1], len(crowd), verbose=0),
        failure(model.get_layer("bags").set_rows, crowd[:, 0], ones),
        failure(model.save_weights, FOLDER / f"{os.getpid()}.weights.h5"),
    ]
    tf_sparse.save_checkpoint(model, FOLDER / "dynamic")
    tf_sparse.export(model, FOLDER / "dynamic_export")
    return dynamic_twins.contents(model), errors


def ships(_):
    exported.ship_for_two_days(exported.changing(STRATEGY), FOLDER / "shipped")


def keeps_checkpoints(_):
    model = twins.build("sgd", STRATEGY)
    stock = keras.callbacks.ModelCheckpoint(FOLDER / "stock.keras")
    error = (
        failure(twins.fit, model, "sgd", callbacks=[stock]),
        int(model.optimizer.iterations.numpy()),
    )
    keeper = tf_sparse.callbacks.ModelCheckpoint(FOLDER / "run", "loss", max_to_keep=1)
    twins.fit(model, "sgd", callbacks=[keeper])
    return error, keeper.latest
