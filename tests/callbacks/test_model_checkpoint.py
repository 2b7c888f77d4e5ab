import contextlib
import os
import pathlib
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from epochs import fit, pretend_to_fit
from helpers import assert_same_weights, examples, small_model

from tf_sparse import SparseAdam, load_checkpoint, save_checkpoint
from tf_sparse.callbacks import BackupAndRestore, ModelCheckpoint
from tf_sparse.saving import locks
from tf_sparse.tables import turns

NAN = float("nan")


def run(keeper, values, name="val_loss", first_epoch=0):
    """An epoch has five steps, and logs the next of the values."""

    def step(*_, **__):
        model.optimizer.apply([tf.ones(1)], [model.weights[-1]])

    model, logs = small_model(SparseAdam()), [{name: value} for value in values]
    model.optimizer.build(model.weights)
    stepping = keras.callbacks.LambdaCallback(on_train_batch_end=step)
    pretend_to_fit(model, [stepping, keeper], [{}] * first_epoch + logs, 5, first_epoch)
    return model


def steps_in(folder):
    model = small_model(SparseAdam())
    load_checkpoint(model, folder)
    return int(model.optimizer.iterations)


@pytest.mark.parametrize(
    ("options", "kept", "best"),
    [
        ({}, [5, 10, 15, 20, 25], 10),
        ({"max_to_keep": 2}, [10, 20, 25], 10),
        ({"max_to_keep": 1, "mode": "max"}, [20, 25], 20),
        ({"save_best_only": True}, [5, 10], 10),
        ({"save_best_only": True, "max_to_keep": 1}, [10], 10),
        ({"save_freq": 12}, [5, 10, 12, 24], 10),
    ],
    ids=str,
)
def test_keeps_the_best_and_the_latest(tmp_path, options, kept, best):
    keeper = ModelCheckpoint(tmp_path, **options)
    assert keeper.latest is keeper.best is None
    run(keeper, [3, 1, NAN, 4, 1])
    assert [steps_in(folder) for folder in sorted(tmp_path.iterdir())] == kept
    assert (steps_in(keeper.latest), steps_in(keeper.best)) == (kept[-1], best)


def test_a_resumed_run_keeps_the_best_and_clears_only_what_a_kill_left(tmp_path):
    run(ModelCheckpoint(tmp_path), [1, 2])
    os.remove(tmp_path / "checkpoint-000002/manifest.json")
    (tmp_path / "checkpoint-000007").mkdir()
    (tmp_path / "checkpoint-000007/mine").touch()
    keeper = ModelCheckpoint(tmp_path, max_to_keep=1)
    assert keeper.latest == keeper.best == str(tmp_path / "checkpoint-000001")
    model, loaded = run(keeper, [3, 2], first_epoch=1), small_model()
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["1", "7", "9"]
    load_checkpoint(loaded, keeper.latest)
    assert_same_weights(loaded, model)


def losses(*values):
    return [{"val_loss": value} for value in values]


def numbers_in(folder):
    return [int(path.name[-6:]) for path in sorted(folder.glob("checkpoint-*"))]


@pytest.mark.parametrize("save_best_only", [False, True])
def test_an_earlier_run_does_not_compete_and_counts_for_max_to_keep(tmp_path, save_best_only):
    model, keeper = small_model(), ModelCheckpoint(tmp_path, "val_loss", "min", save_best_only)
    keeper.max_to_keep = 1
    pretend_to_fit(model, [keeper], losses(1))
    load_checkpoint(model, keeper.latest)
    pretend_to_fit(model, [keeper], losses(5, 3))
    assert numbers_in(tmp_path) == [3]
    assert keeper.best == ModelCheckpoint(tmp_path).best == str(tmp_path / "checkpoint-000003")


def test_short_fits_do_not_fill_a_folder_that_version_2_began(tmp_path):
    formats = pathlib.Path(__file__).parents[1] / "fixtures/formats"
    shutil.copytree(next(formats.glob("2/**/manifest.json")).parent, tmp_path / "checkpoint-000001")
    save_checkpoint(model := small_model(), tmp_path / "checkpoint-000002")
    for loss in (1, 2, 3):
        pretend_to_fit(model, [ModelCheckpoint(tmp_path, max_to_keep=2)], losses(loss))
    assert numbers_in(tmp_path) == [2, 4, 5]


def test_it_takes_its_turn_before_any_folder_as_a_save_does(tmp_path, monkeypatch):
    def writing(directory):
        in_turn.append(model.weights[0].storage.number in turns._threads)
        return lock(directory)

    model, lock, in_turn = small_model(), locks.writing, []
    monkeypatch.setattr(locks, "writing", writing)
    pretend_to_fit(model, [ModelCheckpoint(tmp_path)], [{}])
    assert in_turn == [True, True]


@pytest.mark.parametrize("kind", [ModelCheckpoint, BackupAndRestore])
@pytest.mark.parametrize(
    ("name", "loss", "is_poison"),
    [
        ("head/kernel", np.inf, True),
        ("head_kernel_velocity", 1, True),
        ("head/kernel", 1, False),
        ("head_kernel_average", 1, False),
        ("head/bias", np.inf, False),
    ],
)
def test_inf_is_not_saved_unless_it_may_be_meant(tmp_path, kind, name, loss, is_poison):
    model = small_model(SparseAdam(use_ema=True))
    model.get_layer("head").bias.trainable = False
    model.optimizer.build(model.trainable_weights)
    (variable,) = (v for v in (*model.weights, *model.optimizer.variables) if v.path.endswith(name))
    variable.assign(np.full(variable.shape, -np.inf))
    refusal = pytest.raises(ValueError, match=f"{name}' holds inf")
    with refusal if is_poison else contextlib.nullcontext():
        pretend_to_fit(model, [kind(tmp_path)], [{"loss": loss}])
    assert not (is_poison and list(tmp_path.rglob("manifest.json")))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("fails_in", [0, 1, 2])
def test_a_backup_resumes_its_own_run(tmp_path, order, fails_in):
    """In epoch 0, the latest checkpoint is still that of the earlier run."""

    def callbacks():
        return [BackupAndRestore(tmp_path / "backup", 1), ModelCheckpoint(tmp_path)][::order]

    pretend_to_fit(small_model(), callbacks(), losses(1))
    epochs = iter(range(3))
    failing = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: 1 / (next(epochs) - fails_in)
    )
    with pytest.raises(ZeroDivisionError):
        pretend_to_fit(small_model(), [*callbacks(), failing], losses(3, 4, 5))
    pretend_to_fit(small_model(), callbacks(), losses(3, 4, 5))
    assert numbers_in(tmp_path) == [1, 2, 3, 4]
    assert ModelCheckpoint(tmp_path).best == str(tmp_path / "checkpoint-000002")


def test_what_the_user_saved_among_its_folders_is_not_deleted(tmp_path):
    def save_over(epoch, logs):
        if epoch < 2:
            save_checkpoint(model, tmp_path / f"checkpoint-00000{2 * epoch + 1}")

    model, saving = small_model(), keras.callbacks.LambdaCallback(on_epoch_end=save_over)
    keeper = ModelCheckpoint(tmp_path, max_to_keep=1)
    pretend_to_fit(model, [keeper, saving], losses(4, 3, 2, 1))
    assert numbers_in(tmp_path) == [1, 3, 5]


@pytest.mark.parametrize("name", ["head/kernel", "head_kernel_momentum"])
def test_nan_is_not_saved_in_place_of_the_last_checkpoint(tmp_path, name):
    def poison(epoch, logs):
        if epoch == 1:
            (variable,) = (v for v in every if v.path.endswith(name))
            variable.assign(np.full(variable.shape, NAN))

    model, keeper = small_model(SparseAdam()), ModelCheckpoint(tmp_path, max_to_keep=1)
    model.optimizer.build(model.weights)
    every = [*model.weights, *model.optimizer.variables]
    poisoning = keras.callbacks.LambdaCallback(on_epoch_begin=poison)
    with pytest.raises(ValueError, match=f"{name}' holds NaN"):
        pretend_to_fit(model, [poisoning, keeper], [{}, {}])
    assert numbers_in(tmp_path) == [1]


def test_auto_mode_follows_the_metric(tmp_path):
    model, (ids, labels) = small_model(), examples()
    model.compile(SparseAdam(0.1), "mse", metrics=[keras.metrics.BinaryAccuracy("right")])
    keeper = ModelCheckpoint(tmp_path / "a", "right")
    history = fit(model, 4, (ids, labels > 0), callbacks=[keeper]).history["right"]
    assert history[0] < max(history)
    assert keeper.best.endswith(str(history.index(max(history)) + 1))
    with pytest.raises(ValueError, match='Pass mode="max" or "min"'):
        run(ModelCheckpoint(tmp_path / "b", "own"), [1], "own")


def test_a_missing_metric_warns_and_saves(tmp_path):
    keeper = ModelCheckpoint(tmp_path, save_best_only=True)
    with pytest.warns(UserWarning, match="monitors 'val_loss', but the logs have only"):
        run(keeper, [1], "other")
    assert steps_in(keeper.latest) == 5 and keeper.best is None


@pytest.mark.parametrize(
    "options", [{"mode": "up"}, {"max_to_keep": 0}, {"save_freq": 0}, {"monitor": None}]
)
def test_bad_arguments(tmp_path, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        ModelCheckpoint(tmp_path, **options)


def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path):
    run(keeper := ModelCheckpoint(tmp_path), [1, 2])
    (tmp_path / "checkpoint-000001/manifest.json").write_text("{")
    with pytest.warns(UserWarning, match="checkpoint-000001/manifest.json is damaged"):
        assert keeper.best == keeper.latest
