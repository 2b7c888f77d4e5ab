import contextlib
import os
import signal

import keras
import numpy as np
import pytest
from epochs import pretend_to_fit
from helpers import ROWS, assert_same_weights, examples, fit, run_python, small_model

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseAdam, load_checkpoint, save_checkpoint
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
    handler = signal.signal(signal.SIGTERM, listener := lambda *_: heard.append(True))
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
        assert signal.getsignal(signal.SIGTERM) is listener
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


@pytest.mark.parametrize("when", ["on_train_begin", "on_epoch_begin", "on_train_end"])
def test_an_ordinary_checkpoint_is_neither_replaced_nor_deleted(tmp_path, when):
    model, mine = small_model(SparseAdam()), small_model(num_shards=2)
    saving = keras.callbacks.LambdaCallback(
        **{when: lambda *_, **__: save_checkpoint(mine, tmp_path)}
    )
    refusal = pytest.raises(ValueError, match="is not a backup")
    with contextlib.nullcontext() if when == "on_train_end" else refusal:
        pretend_to_fit(model, [saving, BackupAndRestore(tmp_path)], [{}])
    assert len(load_checkpoint(model, tmp_path).loaded) == 3
    assert_same_weights(model, mine)


@pytest.mark.sampled
@pytest.mark.parametrize("save_freq", ["epoch", 1, 1000])
@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_nan_neither_replaces_nor_deletes_the_backup(tmp_path, kind, terminates, save_freq):
    def poison(*_, **__):
        model.get_layer("table").set_rows([3, 7], [[0] * 4, [0, np.nan, 0, 0]])
        model.stop_training = terminates

    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, kind(9, 4, "zeros", name="table", num_shards=2)(ids))
    pretend_to_fit(model, [BackupAndRestore(tmp_path, delete_checkpoint=False)], [{}])
    poisoning = keras.callbacks.LambdaCallback(on_train_batch_end=poison)
    expect = pytest.warns if terminates else pytest.raises
    message = r"'table/embeddings' holds NaN for the id 7\..*`reset_rows`"
    with expect(UserWarning if terminates else ValueError, match=message):
        pretend_to_fit(model, [poisoning, BackupAndRestore(tmp_path, save_freq)], [{}, {}])
    load_checkpoint(model, tmp_path)
    assert not model.get_layer("table").get_rows([7]).any()


def test_a_forked_child_does_not_inherit_the_wait(tmp_path):
    def fork(*_):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    statuses, forking = [], keras.callbacks.LambdaCallback(on_epoch_end=fork)
    fit(small_model(SparseAdam()), 1, callbacks=[BackupAndRestore(tmp_path), forking])
    assert statuses == [-signal.SIGTERM]
