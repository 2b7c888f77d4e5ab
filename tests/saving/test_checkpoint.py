import json
import shutil

import keras
import numpy as np
import pytest
from helpers import ROWS, assert_same_weights, fit, small_model
from sampling import also_in_ci

from tf_sparse import (
    DistEmbedding,
    LossScaleOptimizer,
    SparseAdagrad,
    SparseAdam,
    load_checkpoint,
    save_checkpoint,
)
from tf_sparse.saving import contents
from tf_sparse.tables.fixed.span import FixedSpan


@pytest.fixture(autouse=True)
def pieces_of_three_rows(monkeypatch):
    monkeypatch.setattr(contents, "PIECE_BYTES", 48)


def adam():
    return LossScaleOptimizer(
        SparseAdam(0.05, bias_correction="per_row", gradient_accumulation_steps=3)
    )


def saved(folder, **sharding):
    model = small_model(adam(), **sharding)
    fit(model, 1)
    save_checkpoint(model, folder)
    return model


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ({"num_shards": 4}, {"num_shards": 6}),
        ({"num_shards": 2, "partition": "range"}, {}),
        *also_in_ci(({}, {"num_shards": 5}), ({"num_shards": 3}, {"partition": [1, 1, 9]})),
    ],
    ids=str,
)
def test_resumes_under_another_sharding(tmp_path, saved_as, loaded_as):
    model, resumed = saved(tmp_path, **saved_as), small_model(adam(), **loaded_as)
    load_checkpoint(resumed, tmp_path)
    fit(model), fit(resumed)
    assert_same_weights(resumed, model)


@pytest.mark.parametrize("by_default", ["save", "load"])
def test_the_format_needs_only_the_abstract_methods_of_a_span(tmp_path, monkeypatch, by_default):
    """One side goes without FixedSpan's shortcuts, as a new kind of table would."""
    model, resumed = small_model(adam(), num_shards=3), small_model(adam(), partition=[1, 1, 9])
    fit(model, 1)
    shortcuts = {"dump", "holds_any", "read_into", "write_rows"}
    for action, run, each in (("save", save_checkpoint, model), ("load", load_checkpoint, resumed)):
        with monkeypatch.context() as patch:
            for name in shortcuts if action == by_default else ():
                patch.delattr(FixedSpan, name)
            run(each, tmp_path)
    fit(model), fit(resumed)
    assert_same_weights(resumed, model)


def test_larger_table_keeps_its_new_rows_and_a_smaller_one_is_refused(tmp_path):
    model, larger = saved(tmp_path, num_shards=2), small_model(adam(), ROWS + 7, num_shards=3)
    initial = larger.get_layer("table").get_table()
    load_checkpoint(larger, tmp_path)
    fit(model), fit(larger)
    expected = np.concatenate([model.get_layer("table").get_table(), initial[ROWS:]])
    np.testing.assert_array_equal(larger.get_layer("table").get_table(), expected)
    with pytest.raises(ValueError, match=rf"shape \({ROWS - 1}, 4\).*shape \({ROWS}, 4\)"):
        load_checkpoint(small_model(rows=ROWS - 1), tmp_path)


def test_matches_by_structure_and_restores_dropout_seeds(tmp_path):
    def build():
        layers = [
            DistEmbedding(ROWS, 2),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
        model.compile(keras.optimizers.RMSprop(), "mse")
        return model

    model, resumed = build(), build()
    assert model.weights[0].path != resumed.weights[0].path
    fit(model, 1)
    save_checkpoint(model, "ram://" + tmp_path.name)
    load_checkpoint(resumed, "ram://" + tmp_path.name)
    assert fit(model).history == fit(resumed).history


def test_stock_embedding_loads_into_ours_and_back(tmp_path):
    stock, ours, again = (
        small_model(embedding=keras.layers.Embedding),
        small_model(num_shards=3),
        small_model(embedding=keras.layers.Embedding),
    )
    stock.set_weights([w + 1 for w in stock.get_weights()])
    for source, destination in ((stock, ours), (ours, again)):
        save_checkpoint(source, tmp_path)
        load_checkpoint(destination, tmp_path)
    np.testing.assert_array_equal(again.get_weights()[0], stock.get_weights()[0])


def test_other_optimizer_is_refused_and_none_is_fine(tmp_path):
    model, bare = saved(tmp_path), small_model()
    for optimizer, message in (
        (SparseAdagrad(), "pass optimizer=False"),
        (LossScaleOptimizer(SparseAdam()), "arrays"),
    ):
        other = small_model(optimizer)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(other, tmp_path)
        assert_same_weights(other, bare)
    load_checkpoint(bare, tmp_path)
    assert_same_weights(bare, model)


def test_bad_file_is_named_and_the_model_stays(tmp_path):
    saved(tmp_path / "good", num_shards=2)
    other = saved(tmp_path / "other", num_shards=2)
    fit(other, 1)
    save_checkpoint(other, tmp_path / "other")

    def replace_both(file, pattern, folder):
        for source in folder.glob(f"{pattern}.*"):
            shutil.copy(source, file.with_suffix(source.suffix))

    def flip_a_bit(file):
        content = bytearray(file.read_bytes())
        content[-9] ^= 1
        file.write_bytes(content)

    last = "optimizer6-1-3"  # late in the order of loading
    model, untouched = small_model(adam()), small_model()
    for suffix in ("index", "data-00000-of-00001"):
        for harm in (
            lambda file: file.unlink(),
            lambda file: file.write_bytes(file.read_bytes()[:-10]),
            lambda file: file.write_bytes(b""),
            lambda file: shutil.copy(next((tmp_path / "other").glob(f"*/{file.name}")), file),
            lambda file: replace_both(file, f"*/{last}", tmp_path / "other"),
            lambda file: replace_both(file, "optimizer6-0-3", file.parent),
            *([flip_a_bit] if suffix != "index" else []),
        ):
            shutil.rmtree(tmp_path / "bad", ignore_errors=True)
            shutil.copytree(tmp_path / "good", tmp_path / "bad")
            (file,) = (tmp_path / "bad").glob(f"*/{last}.{suffix}")
            harm(file)
            with pytest.raises((ValueError, FileNotFoundError), match=file.name):
                load_checkpoint(model, tmp_path / "bad")
            assert_same_weights(model, untouched)


def test_bad_manifest(tmp_path):
    model = small_model()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(model, tmp_path)
    save_checkpoint(model, tmp_path)
    manifest = tmp_path / "manifest.json"
    good = json.loads(manifest.read_text())
    for content, message in (
        ({**good, "version": 99}, "version 99"),
        ({**good, "generation": ".."}, "damaged"),
        ([], "damaged"),
    ):
        manifest.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            load_checkpoint(model, tmp_path)


def test_later_save_replaces_only_its_own_files_and_shows_progress(tmp_path, capsys):
    (tmp_path / "data-mine").mkdir()
    save_checkpoint(saved(tmp_path), tmp_path)
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "data-mine").exists()
    assert "piece saved" in capsys.readouterr().out


def test_normalization_computes_with_the_loaded_statistics(tmp_path):
    old, new = (keras.Sequential([keras.Input((1,)), keras.layers.Normalization()]) for _ in "ab")
    old.layers[0].adapt(np.float32([[10], [20]]))
    save_checkpoint(old, tmp_path)
    load_checkpoint(new, tmp_path)
    assert new(np.float32([[25]])).numpy().tolist() == [[2]]
