"""Finds out what a path holds, and describes it in what JSON can hold.

docs/reading-checkpoints.md lists the fields. text.py puts them into words.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse.command import progress
from tf_sparse.saving import files, foreign
from tf_sparse.saving.checkpoint_reader import read_checkpoint
from tf_sparse.saving.manifest import content_in
from tf_sparse.serving import change_file, draft
from tf_sparse.serving.stored_export import StoredExport

gfile = tf.io.gfile

Facts: TypeAlias = dict[str, Any]
# Adds to the facts, which have the `path`. It checks all that it can unless it is told to be quick.
Describer: TypeAlias = Callable[[Facts, bool], None]

# What a damaged, missing or foreign file raises. Any other OSError is the storage's fault.
_DAMAGE = (ValueError, FileNotFoundError)


def inspect(path: str, quick: bool) -> Facts:
    """Returns the facts, in which `problem` names any damage. Raises if the path is foreign."""
    with files.naming_io_errors(path):
        if kind := _kind_of(path):
            return _facts(path, kind, quick)
        if gfile.isdir(path) and (entries := list(_entries(path, quick))):
            return _facts_of_folder(path, entries, quick)
        found = foreign.what_is(path)
        hint = " Nor is anything directly in it, so try the folders there." * gfile.isdir(path)
    raise ValueError(found or f"{path} is not a checkpoint, an export or a change file.{hint}")


def _kind_of(path: str) -> str | None:
    """Returns what the path is meant to be, even if it is damaged."""
    if not gfile.isdir(path):
        return "change file" if gfile.exists(path) and change_file.seems_to_be_at(path) else None
    if foreign.has_data(path) or (content_in(path) and not foreign.is_data_folder(path)):
        return "checkpoint"
    parts = (draft.GRAPH_FILE, "variables/variables.index")
    return "export" if any(gfile.exists(gfile.join(path, part)) for part in parts) else None


def _facts(path: str, kind: str, quick: bool) -> Facts:
    facts: Facts = {"path": path, "kind": kind, "whole": None if quick else True, "problem": None}
    try:
        _DESCRIBERS[kind](facts, quick)
    except foreign.ForeignError:
        raise
    except _DAMAGE as error:
        facts |= {"whole": False, "problem": progress.one_line(error)}
    return facts


def _checkpoint(facts: Facts, quick: bool) -> None:
    reader = read_checkpoint(facts["path"])
    manifest = reader.manifest
    facts |= {
        "version": manifest.version,
        "step": None,
        "epoch": manifest.epoch,
        "score": manifest.score and dataclasses.asdict(manifest.score),
        "optimizers": list(map(str, manifest.optimizers)),
        "bytes": sum(array.bytes for array in manifest.arrays),
        "optimizer_bytes": sum(array.bytes for array in manifest.optimizer),
        "shipments": [{"series": s.export, "number": s.number} for s in manifest.shipments],
        "tables": {name: dataclasses.asdict(table) for name, table in reader.tables.items()},
    }
    reader.check_listing()
    facts["step"] = reader.step
    if not quick:
        with progress.shown(f"Checking {facts['path']}") as on_progress:
            reader.check(on_progress)


def _export(facts: Facts, quick: bool) -> None:
    export = StoredExport(facts["path"])
    facts |= {"series": export.export, "signatures": export.signatures}
    facts["bytes"] = sum(array.bytes for array in export.arrays().values())
    facts["tables"] = {
        layer: {
            "bytes": sum(array.bytes for array in arrays),
            "arrays": [{"dtype": array.dtype.name, "shape": array.shape} for array in arrays],
        }
        for layer, arrays in export.tables().items()
    }
    export.check_listing()
    if not quick:
        with progress.shown(f"Checking {facts['path']}") as on_progress:
            export.check_variables(on_progress)


def _change_file(facts: Facts, quick: bool) -> None:
    file = change_file.ChangeFile(facts["path"])
    facts |= {"series": file.export, "first_number": file.numbers[0], "number": file.numbers[-1]}
    facts["bytes"] = sum(form.bytes for form in file.forms.values())
    facts["tables"] = {}
    for index, forms in sorted(file.tables.items()):
        counts = {field: form.shape[0] for field, form in forms.items() if form.shape}
        facts["tables"][f"table{index}"] = {
            "rows": counts.get("rows", 0),
            "dropped": counts.get("dropped", 0),
            "has_all_rows": "ids" not in forms,
            "bytes": sum(form.bytes for form in forms.values()),
        }
    if not quick:
        with progress.shown(f"Checking {facts['path']}"):
            file.check()


_DESCRIBERS: dict[str, Describer] = {
    "checkpoint": _checkpoint,
    "export": _export,
    "change file": _change_file,
}


def _entries(directory: str, quick: bool) -> Iterator[Facts]:
    """Describes what is ours directly in a folder, less drafts, which are hidden."""
    names = sorted(files.listing(directory), key=lambda name: (len(name), name))  # 9 before 10
    for path in map(partial(gfile.join, directory), (n for n in names if not n.startswith("."))):
        try:
            if kind := _kind_of(path):
                yield _facts(path, kind, quick)
        except foreign.ForeignError:
            continue
        except OSError:
            if gfile.exists(path):  # or else a job has deleted it, to keep only its latest
                raise


def _facts_of_folder(path: str, entries: list[Facts], quick: bool) -> Facts:
    gaps = list(_gaps(entries))
    problems = [entry["problem"] for entry in entries if entry["problem"]]
    for gap in gaps:
        lacking = change_file.named(range(gap["first_number"], gap["number"] + 1))
        problems.append(f"{path} lacks {lacking}, which a server needs after a restart.")
    problem = next(itertools.chain(problems, _forks(entries)), None)
    whole = False if problem else None if quick else True
    facts = {"path": path, "kind": "folder", "whole": whole, "problem": problem}
    return facts | {"entries": entries, "gaps": gaps}


def _forks(entries: list[Facts]) -> Iterator[str]:
    """Yields a message for each two sound files of a series that disagree about a number."""
    sound = (change_file.ChangeFile(entry["path"]) for entry in _sound_files(entries))
    for one, other, _ in change_file.disagreements(sound):
        yield f"{one.path} and {other.path} are from different runs of one series."


def _sound_files(entries: list[Facts]) -> list[Facts]:
    return [entry for entry in entries if entry["kind"] == "change file" and not entry["problem"]]


def _gaps(entries: list[Facts]) -> Iterator[Facts]:
    """Yields the runs of numbers that a series lacks before its last sound file in a folder."""
    sound = _sound_files(entries)
    runs = sorted((entry["series"], entry["first_number"], entry["number"]) for entry in sound)
    for series, group in itertools.groupby(runs, lambda run: run[0]):
        reached = 0
        for _, first, last in group:
            if first > reached + 1:
                yield {"series": series, "first_number": reached + 1, "number": first - 1}
            reached = max(reached, last)
