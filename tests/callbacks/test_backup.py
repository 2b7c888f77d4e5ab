import os
import signal

import keras
import numpy as np
import pytest
from helpers import ROWS, assert_same_weights, examples, fit, run_python, small_model

from tf_sparse import DistEmbedding, SparseAdam, save_checkpoint
from tf_sparse.callbacks import BackupAndRestore


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == 8:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("save_freq", "steps"), [("epoch", 15), (7, 17)])
def test_backup_and_restore(tmp_path, save_freq, steps):
    def run(*callbacks):
        model = small_model(SparseAdam(0.05))
        return model, fit(
            model, 3, callbacks=[BackupAndRestore(tmp_path / "backup", save_freq), *callbacks]
        )

    with pytest.raises(KeyboardInterrupt):
        run(Interrupt())
    model, history = run()
    assert (history.epoch, model.optimizer.iterations.numpy()) == ([1, 2], steps)
    assert not (tmp_path / "backup").exists()
    if save_freq == "epoch":
        assert_same_weights(model, run()[0])
    assert fit(model, 1, examples(8)).epoch == [0]


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.head = DistEmbedding(ROWS, 4), keras.layers.Dense(1)

    def call(self, ids):
        return self.head(keras.ops.sum(self.table(ids), 1))


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_model_that_is_not_built_yet_resumes(tmp_path, eagerly):
    def run(epochs, folder):
        keras.utils.set_random_seed(0)
        model = Unbuilt()
        model.compile(SparseAdam(0.05), "mse", run_eagerly=eagerly)
        backup = BackupAndRestore(tmp_path / folder, delete_checkpoint=False)
        return fit(model, epochs, callbacks=[backup]).epoch, model.get_weights()

    run(1, "a")
    uninterrupted = run(2, "b")[1]
    np.testing.assert_equal(run(2, "a"), ([1], uninterrupted))
    np.testing.assert_equal(run(2, "a"), ([], uninterrupted))


@pytest.mark.parametrize(
    ("moment", "steps", "epochs"),
    [("on_train_batch_begin", 8, [1, 2]), ("on_epoch_end", 10, [2]), ("on_train_end", 15, [])],
)
def test_sigterm_saves_and_exits(tmp_path, moment, steps, epochs):
    def strike(*_, **__):
        if int(model.optimizer.iterations) == steps - (moment == "on_train_batch_begin"):
            os.kill(os.getpid(), signal.SIGTERM)

    heard, later = [], keras.callbacks.History()
    handler = signal.signal(signal.SIGTERM, own := lambda *_: heard.append(True))
    try:
        model, striking = (
            small_model(SparseAdam()),
            keras.callbacks.LambdaCallback(**{moment: strike}),
        )
        with pytest.raises(SystemExit, match="143"):
            fit(model, 3, callbacks=[striking, BackupAndRestore(tmp_path, 1000), later])
        assert len(later.epoch) == 3 - len(epochs), "a later callback missed a finished epoch"
        assert heard == [True] and int(model.optimizer.iterations) == steps
        resumed = small_model(SparseAdam())
        assert fit(resumed, 3, callbacks=[BackupAndRestore(tmp_path)]).epoch == epochs
        assert int(resumed.optimizer.iterations) == steps + 5 * len(epochs)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, handler)


AFTER_A_FAILED_FIT = """
import contextlib, signal, sys, keras, helpers, tf_sparse
failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
backup = tf_sparse.callbacks.BackupAndRestore(sys.argv[1])
with contextlib.suppress(ZeroDivisionError):
    helpers.fit(helpers.small_model(tf_sparse.SparseSGD()), callbacks=[backup, failing])
striking = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: signal.raise_signal(15))
helpers.fit(helpers.small_model(tf_sparse.SparseSGD()), callbacks=[striking])
"""


def test_sigterm_is_not_swallowed_after_fit_has_failed(tmp_path):
    run_python("-c", AFTER_A_FAILED_FIT, tmp_path, status=-signal.SIGTERM)


def test_an_ordinary_checkpoint_is_not_replaced_silently(tmp_path):
    model = small_model(SparseAdam())
    save_checkpoint(model, tmp_path)
    with pytest.warns(UserWarning, match="is not a backup"):
        fit(model, 1, callbacks=[BackupAndRestore(tmp_path)])


def test_a_forked_child_does_not_inherit_the_wait(tmp_path):
    def fork(*_):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    statuses, forking = [], keras.callbacks.LambdaCallback(on_epoch_end=fork)
    fit(small_model(SparseAdam()), 1, callbacks=[BackupAndRestore(tmp_path), forking])
    assert statuses == [-signal.SIGTERM]
