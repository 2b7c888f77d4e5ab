import os

import keras
import pytest
from helpers import assert_same_weights, examples, fit, small_model

from tf_sparse import SparseAdam, load_checkpoint
from tf_sparse.callbacks import ModelCheckpoint

NAN = float("nan")


def run(keeper, values, name="val_loss"):
    """An epoch has five steps, and logs the next of the values."""
    logging = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update({name: values[epoch]})
    )
    model = small_model(SparseAdam())
    fit(model, len(values), callbacks=[logging, keeper])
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


def test_a_later_run_keeps_the_best_and_clears_only_what_a_kill_left(tmp_path):
    run(ModelCheckpoint(tmp_path), [1, 2])
    os.remove(tmp_path / "checkpoint-000002/manifest.json")
    (tmp_path / "checkpoint-000007").mkdir()
    (tmp_path / "checkpoint-000007/mine").touch()
    keeper = ModelCheckpoint(tmp_path, max_to_keep=1)
    assert keeper.latest == keeper.best == str(tmp_path / "checkpoint-000001")
    model, loaded = run(keeper, [3, 2]), small_model()
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["1", "7", "9"]
    load_checkpoint(loaded, keeper.latest)
    assert_same_weights(loaded, model)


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
