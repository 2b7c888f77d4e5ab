"""The file that says what a checkpoint holds. Writing it is what commits the checkpoint.

The annotations of these dataclasses are also the file's schema, which schema.py checks.
"""

import dataclasses
import hashlib
import itertools
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import tensorflow as tf

from tf_sparse.saving import files, schema
from tf_sparse.tables import disk
from tf_sparse.tables.saved import (
    FORMAT_FIELDS,
    PERIOD_FIELDS,
    Count,
    Positive,
    SavedArray,
    Statistics,
)

FORMAT, VERSION, FILE_NAME = "tf_sparse checkpoint", 3, "manifest.json"
# The name of the folder that holds the bundles, and the name that it had in version 1.
GENERATION, GENERATION_1 = re.compile(r"tf_sparse-[0-9a-f]{32}"), re.compile(r"data-[0-9a-f]{32}")
# The attribute that holds the optimizer of a compiled model.
COMPILED = "optimizer"


@dataclass(frozen=True, kw_only=True)
class Array(SavedArray):
    """A weight, a collection's table or optimizer state. docs/checkpoints.md has the fields."""

    name: str
    table: str | None = None
    parts: Positive | None = None
    layers: list[str] = field(default_factory=list)
    weight: str | None = None
    slot: str | None = None

    @property
    def path(self) -> str:
        """The path of its variable, which for a collection holds several tables."""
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
        """Its name for messages, with any names of outer models that its path lacks."""
        known = self.name.split("/")
        outer = (name for name in self.layers if name not in known and not name.startswith("<"))
        return "/".join([*outer, self.name])

    def part_bundle(self, part: int) -> str:
        return f"{self.key}-part{part}"

    def bundles(self) -> Iterator[str]:
        yield from (piece.bundle for piece in self.pieces())
        if self.parts and self.parts > 1:
            yield from map(self.part_bundle, range(self.parts))

    def contradiction(self, place: str, is_state: bool) -> str | None:
        if self.table and not self.name.endswith(f"/{self.table}"):
            return f"`{place}name` does not end with its `table`"
        if self.parts and self.piece_rows:
            return f"`{place}piece_rows` must be null for a residual"
        return super().contradiction(place, is_state)


@dataclass(frozen=True)
class OptimizerEntry:
    """One optimizer, with any that it wraps."""

    kind: str
    attribute: str | None  # where the model holds it, if it does
    name: str | None  # if the user gave one
    weights: list[str]  # the keys of those that it was built for
    arrays: Count  # how many arrays of state it has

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
    vocabulary_size: Count
    vocabulary_hash: str


@dataclass(frozen=True)
class Score:
    """What `ModelCheckpoint` monitored when it saved."""

    monitor: str
    value: float
    mode: Annotated[str, lambda mode: mode in ("min", "max")]


@dataclass(frozen=True)
class ShippedArray:
    """Tables that a server holds in one array."""

    tables: list[Count]  # positions in the shipment's lists
    encoding: str
    tracked: bool


@dataclass(frozen=True)
class Shipment:
    """An updatable export, and how far its change files have come."""

    export: Count  # drawn at random
    started: Count  # in nanoseconds since 1970
    number: Count  # of the latest change file, or 0
    checksum: int  # of that file
    model_name: str | None  # if the user gave one
    forms: list[str]  # of each weight of the model, what must not change
    arrays: list[ShippedArray]
    # For each layer with constants, its name and their hash.
    constants: list[Annotated[list[str], lambda pair: len(pair) == 2]] = field(default_factory=list)
    # Only in a manifest: each weight's key, and the length of its fingerprints, or else -1.
    keys: list[str] = field(default_factory=list)
    lengths: list[Annotated[int, lambda length: length >= -1]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of each weight, for messages
    layers: list[str] = field(default_factory=list)  # what serving/blueprint.py says of each
    ended: list[Count] = field(default_factory=list)  # the exports that this one has succeeded


@dataclass(frozen=True)
class Manifest:
    """The contents of one checkpoint. Its `optimizer` has the state of all its `optimizers`."""

    generation: str  # the folder, beside this file, that holds the bundles
    model: list[Array]
    optimizer: list[Array]
    optimizers: list[OptimizerEntry] = field(default_factory=list)
    epoch: Count | None = None  # for BackupAndRestore
    encoders: list[Encoder] = field(default_factory=list)
    score: Score | None = None
    shipments: list[Shipment] = field(default_factory=list)
    run: str | None = None  # the training run, if a callback saved it
    version: int = VERSION

    @property
    def arrays(self) -> list[Array]:
        return self.model + self.optimizer

    def commit(self, directory: str) -> None:
        """Makes this the folder's manifest by one rename, once it is on the disk."""
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        draft = tf.io.gfile.join(directory, self.generation, FILE_NAME)
        with tf.io.gfile.GFile(draft, "w") as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}, indent=1))
        disk.flush(draft, tf.io.gfile.join(directory, self.generation))
        tf.io.gfile.rename(draft, path(directory), overwrite=True)
        disk.flush(directory, tf.io.gfile.join(directory, ".."))

    @classmethod
    def read(cls, directory: str) -> "Manifest":
        """Returns the folder's manifest, and raises if it is missing, damaged or too new."""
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
        try:
            return _parse(content)
        except ValueError as error:
            raise ValueError(f"{path(directory)} is damaged: {error}.") from None


def _parse(content: dict[str, Any]) -> Manifest:
    """Returns the manifest for the JSON of any version, or raises a ValueError with the reason."""
    fields = dict(content)
    del fields["format"]
    if type(version := fields.get("version")) is not int or version < 1:
        raise ValueError(f"`version` cannot be {reprlib.repr(version)}")
    checksum = fields.pop("checksum", None) if version > 1 else None
    manifest = _upgraded(fields, version)
    if not (GENERATION if version > 1 else GENERATION_1).fullmatch(manifest.generation):
        raise ValueError(f"`generation` cannot be {reprlib.repr(manifest.generation)}")
    for part, arrays in (("model", manifest.model), ("optimizer", manifest.optimizer)):
        for index, array in enumerate(arrays):
            if array.key != f"{part}{index}":
                raise ValueError(f"`{part}[{index}].key` must be '{part}{index}'")
            if problem := array.contradiction(f"{part}[{index}].", is_state=part == "optimizer"):
                raise ValueError(problem)
    if version > 1 and checksum != _checksum(content):
        raise ValueError("it has been changed since it was written")
    return manifest


def _upgraded(fields: dict[str, Any], version: int) -> Manifest:
    """Checks a version's fields against the schema, and returns them in today's form.

    Versions 1 and 2 held only the compiled optimizer, and did not tell runs apart.
    """
    build = partial(schema.build, exemptions=partial(_absent_fields, version))
    if version == VERSION:
        return build(Manifest, fields, "")
    if "optimizer_kind" not in fields:
        raise ValueError("`optimizer_kind` is missing")
    kind = build(str | None, fields.pop("optimizer_kind"), "optimizer_kind")
    manifest = build(Manifest, fields, "")
    if bool(manifest.optimizer) != bool(kind):
        raise ValueError("`optimizer` and `optimizer_kind` contradict each other")
    entry = OptimizerEntry(kind, COMPILED, None, [], len(manifest.optimizer))
    return dataclasses.replace(manifest, optimizers=[entry] if kind else [], run="")


def _absent_fields(version: int, kind: type) -> tuple[set[str], set[str]]:
    """Returns a dataclass's fields that a version never has, and those that it may lack."""
    if kind is Manifest:
        since = {"encoders": 2, "score": 2, "shipments": 2, "optimizers": 3, "run": 3}
        return {name for name in since if version < since[name]}, {"shipments"}
    if kind is Array and version == 1:
        return {"layers", "weight", "slot", "strings", *FORMAT_FIELDS}, {"table", "parts"}
    if kind is Array and version == 2:
        return {"strings"}, FORMAT_FIELDS
    if kind is Array:
        return set(), {"strings"}
    if kind is Statistics:
        return PERIOD_FIELDS if version < 3 else set(), PERIOD_FIELDS
    return set(), {"constants", "names", "layers", "ended"} if kind is Shipment else set()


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
    fields = {name: value for name, value in content.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
