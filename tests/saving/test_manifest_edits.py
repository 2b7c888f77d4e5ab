"""An edited manifest must load exactly what was saved, or raise and leave the model alone."""

import copy
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import collection_for_formats, model_for_formats, small_model

from tf_sparse import load_checkpoint, save_checkpoint
from tf_sparse.saving import manifest

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
VALUES = [None, True, 0, 1, -1, 2, 3, 5, 12, 24, 10**12, 10**30, 1.5, float("nan"), "", "..", "a"]
VALUES += [
    "float16",
    "int64",
    "string",
    "model1",
    [],
    {},
    [0],
    [0, 24],
    [0, 12, 24],
    [[]],
    [10**12, 4],
]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def edited(text, chance):
    if chance.random() < 0.1:
        cut = chance.randrange(len(text))
        return text[:cut] + chance.choice([b"", b"\xff" + text[cut + 1 :], text[cut + 1 :]])
    content = json.loads(text)
    for _ in range(chance.choice([1, 1, 2])):
        (node, key), (other, other_key) = chance.choices(list(places(content)), k=2)
        kind = chance.random()
        if kind < 0.15:
            del node[key]
        elif kind < 0.25 and isinstance(node, list):
            chance.shuffle(node)
        else:
            node[key] = copy.deepcopy(other[other_key] if kind < 0.4 else chance.choice(VALUES))
    return json.dumps(content).encode()


def values(model):
    return [v.value.numpy().tobytes() for v in (*model.weights, *model.optimizer.variables)]


def fill(model):
    for variable in (*model.weights, *model.optimizer.variables):
        variable.value.assign(tf.cast(tf.fill(variable.shape, 7), variable.dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize(
    ("folder", "make"), [("", model_for_formats), ("collection", collection_for_formats)]
)
def test_seeded_edits(tmp_path, version, folder, make):
    shutil.copytree(FORMATS / version / folder / "checkpoint", tmp_path, dirs_exist_ok=True)
    model, path, chance = make(), tmp_path / "manifest.json", random.Random(0)
    load_checkpoint(model, tmp_path)
    saved, text, refused = values(model), path.read_bytes(), 0
    fill(model)
    untouched = values(model)
    for _ in range(500):
        path.write_bytes(edit := edited(text, chance))
        try:
            load_checkpoint(model, tmp_path)
        except (ValueError, FileNotFoundError) as error:
            assert "checkpoint" in str(error) or str(path) in str(error), edit
            assert values(model) == untouched, edit
            refused += 1
        else:
            assert values(model) == saved, edit
            fill(model)
    assert 400 < refused < 500


@pytest.mark.parametrize(
    ("source", "edit", "message"),
    [
        ("3/loop", lambda m: m["model"][0].update(shape=[-1]), "`model[0].shape[0]` cannot be -1"),
        ("3/loop", lambda m: m["model"][0].update(shards=True), "`model[0].shards` cannot be True"),
        ("3/loop", lambda m: m["model"][0].update(dtype="real"), "dtype` cannot be 'real'"),
        ("3/loop", lambda m: m["model"][0].pop("keyed"), "`model[0].keyed` is missing"),
        ("3/loop", lambda m: m["model"][0].update(keyed=True), "contradicts its `census`"),
        ("3/loop", lambda m: m["model"].reverse(), "`model[0].key` must be 'model0'"),
        ("3/loop", lambda m: m.update(epoch=2**63), "`epoch` cannot be"),
        ("3/loop", lambda m: m.update(optimizer_kind=None), "`optimizer_kind` is no known field"),
        ("3/loop", lambda m: m.update(epoch=1), "has been changed since it was written"),
        ("2", lambda m: m.update(run="a"), "`run` is no known field"),
        ("2", lambda m: m.update(optimizer_kind=None), "contradict each other"),
        ("1", lambda m: m["model"][0].update(layers=[]), "`model[0].layers` is no known field"),
    ],
)
def test_a_refusal_names_the_field(tmp_path, source, edit, message):
    content = json.loads((FORMATS / source / "checkpoint/manifest.json").read_text())
    edit(content)
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"is damaged: .*{re.escape(message)}"):
        manifest.Manifest.read(str(tmp_path))


def test_pieces_say_which_rows_they_hold(tmp_path):
    """The two partitions have pieces of equal sizes. Here even the checksum has been mended."""
    model = small_model(num_shards=2, partition="range")
    save_checkpoint(model, tmp_path)
    saved = manifest.Manifest.read(str(tmp_path))
    object.__setattr__(saved.model[0], "boundaries", None)
    saved.commit(str(tmp_path))
    with pytest.raises(ValueError, match=r"range\(0, 12\), and should have .* range\(0, 24, 2\)"):
        load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("failing", [0, 3], ids=["while checking", "while loading"])
def test_a_passing_error_is_not_called_damage(tmp_path, monkeypatch, failing):
    model, restore, calls = small_model(), tf.raw_ops.RestoreV2, iter(range(99))
    save_checkpoint(model, tmp_path)

    def unreliable(**arguments):
        if next(calls) == failing:
            raise tf.errors.UnavailableError(None, None, "The server is busy.")
        return restore(**arguments)

    monkeypatch.setattr(tf.raw_ops, "RestoreV2", unreliable)
    with pytest.raises(OSError, match=r"Try again.*The server is busy") as error:
        load_checkpoint(model, tmp_path)
    assert hasattr(error.value, "__notes__") == (failing > 0)
    assert len(load_checkpoint(model, tmp_path).loaded) == 3
