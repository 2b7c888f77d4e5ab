"""The file that says what a checkpoint holds. Writing it is what commits the checkpoint."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.saving import files, schema
from tf_sparse.tables.keyed.restoration import Statistics
from tf_sparse.tables.partition import Partition

FORMAT, VERSION, FILE_NAME = "tf_sparse checkpoint", 3, "manifest.json"
# Holds every array that has no pieces of its own.
COMMON_BUNDLE = "common"
# The attribute that holds the optimizer of a compiled model.
COMPILED = "optimizer"


class Piece(NamedTuple):
    bundle: str
    shard: int
    start: int  # within the shard
    rows: range  # of the whole array


@dataclass(frozen=True)
class Array:
    """A weight, a collection's table or optimizer state. docs/checkpoints.md has the fields."""

    key: str
    name: str
    dtype: str
    shape: list[int]
    piece_rows: int | None = None
    shards: int = 1
    boundaries: list[int] | None = None
    table: str | None = None
    parts: int | None = None
    layers: list[str] = field(default_factory=list)
    weight: str | None = None
    slot: str | None = None
    keyed: bool = False
    census: Statistics | None = None

    @property
    def path(self) -> str:
        """That of the variable, which for a collection holds several tables."""
        return self.name.removesuffix(f"/{self.table}") if self.table else self.name

    @property
    def variable(self) -> str:
        """Its name within its layer or optimizer, less any number that Keras has made up."""
        return re.sub(r"^variable_\d+$", "variable", self.path.rsplit("/", 1)[-1])

    @property
    def is_named(self) -> bool:
        """Whether a user gave it a name. One in angle brackets is only that of a class."""
        return any(not name.startswith("<") for name in self.layers)

    @property
    def full_name(self) -> str:
        """A path may lack the name of a model around the layer."""
        known = self.name.split("/")
        outer = (name for name in self.layers if name not in known and not name.startswith("<"))
        return "/".join([*outer, self.name])

    def part_bundle(self, part: int) -> str:
        return f"{self.key}-part{part}"

    def bundles(self) -> Iterator[str]:
        """Yields those that hold this array alone."""
        yield from (piece.bundle for piece in self.pieces())
        yield from (piece.bundle for piece in self.waiting_pieces())
        if self.parts and self.parts > 1:
            yield from map(self.part_bundle, range(self.parts))

    def pieces(self) -> Iterator[Piece]:
        if self.piece_rows is None:
            return
        boundaries = tuple(self.boundaries) if self.boundaries else None
        partition = Partition(self.shape[0], self.shards, boundaries)
        for shard in range(self.shards if boundaries else min(self.shards, self.shape[0])):
            rows = partition.rows_of(shard)
            for number, start in enumerate(range(0, len(rows), self.piece_rows)):
                bundle = f"{self.key}-{shard}-{number}"
                yield Piece(bundle, shard, start, rows[start : start + self.piece_rows])

    def waiting_pieces(self) -> Iterator[Piece]:
        """Yields those that list a dynamic table's waiting keys, numbered within each shard."""
        length = self.piece_rows or 1
        for shard, count in enumerate(self.census.waiting if self.census else []):
            for number, start in enumerate(range(0, count, length)):
                bundle = f"{self.key}-waiting-{shard}-{number}"
                yield Piece(bundle, shard, start, range(count)[start : start + length])


@dataclass(frozen=True)
class OptimizerEntry:
    """One optimizer, with any that it wraps."""

    kind: str
    attribute: str | None  # where the model holds it, if it does
    name: str | None  # if the user gave one
    weights: list[str]  # the keys of those that it was built for
    arrays: int  # how many arrays of state it has

    def __str__(self) -> str:
        if self.name:
            return f"{self.kind} '{self.name}'"
        held = self.attribute not in (None, COMPILED)
        return f"{self.kind} in '{self.attribute}'" if held else self.kind


def by_optimizer(entries: Sequence[OptimizerEntry], state: Sequence[Array]) -> list[list[Array]]:
    """Cuts the state of all optimizers into that of each."""
    arrays = iter(state)
    return [list(itertools.islice(arrays, entry.arrays)) for entry in entries]


@dataclass(frozen=True)
class Encoder:
    """The fingerprint of a layer that turns raw values into ids."""

    name: str
    layers: list[str]
    settings: str
    vocabulary_size: int
    vocabulary_hash: str


@dataclass(frozen=True)
class Score:
    """What `ModelCheckpoint` monitored when it saved."""

    monitor: str
    value: float
    mode: str  # "min" or "max"


@dataclass(frozen=True)
class ShippedArray:
    """Tables that a server holds in one array."""

    tables: list[int]  # positions in the shipment's lists
    encoding: str
    tracked: bool


@dataclass(frozen=True)
class Shipment:
    """An updatable export, and how far its change files have come."""

    export: int  # drawn at random
    started: int  # in nanoseconds since 1970
    number: int  # of the latest change file, or 0
    checksum: int  # of that file
    model_name: str | None  # if the user gave one
    forms: list[str]  # of each weight of the model, what must not change
    arrays: list[ShippedArray]
    constants: list[list[str]] = field(default_factory=list)  # a layer's name, and their hash
    # Only in a manifest: each weight's key, and the length of its fingerprints, or else -1.
    keys: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of each weight, for messages
    layers: list[str] = field(default_factory=list)  # what serving/blueprint.py says of each
    ended: list[int] = field(default_factory=list)  # the exports that this one has succeeded


@dataclass(frozen=True)
class Manifest:
    generation: str  # the folder, beside this file, that holds the bundles
    model: list[Array]
    optimizer: list[Array]
    optimizers: list[OptimizerEntry]
    epoch: int | None  # for BackupAndRestore
    encoders: list[Encoder] = field(default_factory=list)
    score: Score | None = None
    shipments: list[Shipment] = field(default_factory=list)
    run: str | None = None  # the training run, if a callback saved it
    version: int = VERSION

    def commit(self, directory: str) -> None:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        draft = tf.io.gfile.join(directory, self.generation, FILE_NAME)
        with tf.io.gfile.GFile(draft, "w") as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}, indent=1))
        files.flush(draft, tf.io.gfile.join(directory, self.generation))
        tf.io.gfile.rename(draft, path(directory), overwrite=True)
        files.flush(directory, tf.io.gfile.join(directory, ".."))

    @classmethod
    def read(cls, directory: str) -> "Manifest":
        if not tf.io.gfile.exists(path(directory)):
            raise FileNotFoundError(
                f"There is no checkpoint in {directory}: it has no {FILE_NAME}."
            )
        content = content_in(directory)
        if content is None:
            raise ValueError(f"{path(directory)} is damaged, or is not a tf_sparse checkpoint's.")
        version = content.get("version")
        if type(version) is int and version > VERSION:
            raise ValueError(
                f"{path(directory)} has format version {version}, but this tf_sparse reads only up "
                f"to version {VERSION}. Upgrade tf_sparse."
            )
        problem = next(schema.problems(content), None)
        checksum = content.pop("checksum", None)
        if not problem and version != 1 and checksum != _checksum(content):
            problem = "it has been changed since it was written"
        if problem:
            raise ValueError(f"{path(directory)} is damaged: {problem}.")
        del content["format"]
        if version in (1, 2):
            _upgrade(content)
        for fields in content["model"]:
            fields["census"] = Statistics(**fields["census"]) if fields.get("census") else None
        for fields in content.get("shipments", []):
            fields["arrays"] = [ShippedArray(**own) for own in fields["arrays"]]
        kinds: dict[str, type] = {"model": Array, "optimizer": Array, "encoders": Encoder}
        kinds |= {"optimizers": OptimizerEntry, "shipments": Shipment}
        for part, kind in kinds.items():
            content[part] = [kind(**fields) for fields in content.get(part, [])]
        content["score"] = Score(**content["score"]) if content.get("score") else None
        return cls(**content)


def _upgrade(content: dict[str, Any]) -> None:
    """Versions 1 and 2 held only the compiled optimizer, and did not tell runs apart."""
    kind, count = content.pop("optimizer_kind"), len(content["optimizer"])
    entry = OptimizerEntry(kind, COMPILED, None, [], count)
    content["optimizers"], content["run"] = [dataclasses.asdict(entry)] if kind else [], ""


def path(directory: str) -> str:
    return tf.io.gfile.join(directory, FILE_NAME)


def content_in(directory: str) -> dict[str, Any] | None:
    """Returns the unchecked fields of the folder's manifest, or None if it has none of ours."""
    if not tf.io.gfile.exists(path(directory)) or tf.io.gfile.isdir(path(directory)):
        return None
    with files.naming_io_errors(path(directory)), tf.io.gfile.GFile(path(directory), "rb") as file:
        text = file.read()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("format") == FORMAT else None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
