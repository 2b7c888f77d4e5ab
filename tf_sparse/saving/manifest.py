"""The file that says what a checkpoint holds. Writing it is what commits the checkpoint."""

import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.saving import files
from tf_sparse.storage.partition import Partition

FORMAT, VERSION, FILE_NAME = "tf_sparse checkpoint", 1, "manifest.json"
GENERATION = re.compile(r"data-[0-9a-f]{32}")
# Holds every array that has no pieces of its own.
COMMON_BUNDLE = "common"


class Piece(NamedTuple):
    bundle: str
    shard: int
    start: int  # within the shard
    rows: range  # of the whole array


@dataclass(frozen=True)
class Array:
    key: str
    name: str  # for people only
    dtype: str
    shape: list[int]
    # With piece_rows, each shard is cut into bundles of that many rows.
    piece_rows: int | None = None
    shards: int = 1
    boundaries: list[int] | None = None
    table: str | None = None  # its name within a collection, or that of the one it is state for
    # A remainder's sum is stored like any array. Of several parts, each is also in a bundle.
    parts: int | None = None

    def part_bundles(self) -> list[str]:
        several = self.parts if self.parts and self.parts > 1 else 0
        return [f"{self.key}-part{part}" for part in range(several)]

    def pieces(self) -> Iterator[Piece]:
        if self.piece_rows is None:
            return
        partition = Partition(
            self.shape[0], self.shards, tuple(self.boundaries) if self.boundaries else None
        )
        for shard in range(self.shards):
            held = partition.rows_of(shard)
            for number, start in enumerate(range(0, len(held), self.piece_rows)):
                yield Piece(
                    f"{self.key}-{shard}-{number}",
                    shard,
                    start,
                    held[start : start + self.piece_rows],
                )


@dataclass(frozen=True)
class Manifest:
    generation: str  # the folder, beside this file, that holds the bundles
    model: list[Array]
    optimizer: list[Array]
    optimizer_kind: str | None
    epoch: int | None  # for BackupAndRestore

    @property
    def has_remainders(self) -> bool:
        return any(array.parts for array in self.optimizer)

    def commit(self, directory: str) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        draft = tf.io.gfile.join(directory, self.generation, FILE_NAME)
        with tf.io.gfile.GFile(draft, "w") as file:
            file.write(json.dumps(content, indent=1))
        files.flush(draft, tf.io.gfile.join(directory, self.generation))
        tf.io.gfile.rename(draft, path(directory), overwrite=True)
        files.flush(directory)

    @classmethod
    def read(cls, directory: str) -> "Manifest":
        if not tf.io.gfile.exists(path(directory)):
            raise FileNotFoundError(
                f"There is no checkpoint in {directory}: it has no {FILE_NAME}."
            )
        try:
            with tf.io.gfile.GFile(path(directory)) as file:
                content: Any = json.loads(file.read())
            kind, version = content.pop("format"), content.pop("version")
            if (
                kind == FORMAT
                and version == VERSION
                and GENERATION.fullmatch(content["generation"])
            ):
                for part in ("model", "optimizer"):
                    content[part] = [Array(**array) for array in content[part]]
                return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError):
            kind = None
        if kind == FORMAT and version != VERSION:
            raise ValueError(
                f"{path(directory)} has format version {version}, but this tf_sparse reads only "
                f"version {VERSION}. Upgrade tf_sparse."
            )
        raise ValueError(f"{path(directory)} is damaged, or is not a tf_sparse checkpoint's.")


def path(directory: str) -> str:
    return tf.io.gfile.join(directory, FILE_NAME)
