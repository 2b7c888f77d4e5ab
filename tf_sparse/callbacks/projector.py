"""Writes tables' most frequent rows as the files that TensorBoard's projector reads."""

import io
import json
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.callbacks.health import Watched
from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.tables.pieces import as_ids
from tf_sparse.transport.base import Transport

_CONFIG = "projector_config.pbtxt"
_ENTRY = 'embeddings {{\n  tensor_name: {}\n  tensor_path: "{}"\n  metadata_path: "{}"\n}}\n'
# Each of these would end a label's cell or line.
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def write(folder: str, tables: Sequence[Watched], count: int, transport: Transport) -> None:
    """Replaces the projector's files in the chief's folder. Every process must call this."""
    processes, config = transport.topology.processes, ""
    for number, (name, stack, span) in enumerate(tables):
        ids, counts = _most_frequent(span.local_counts(), count, processes)
        rows = transport.read_rows(stack, span, ids).astype(np.float32)
        labels = list(map(str, ids))
        if span.storage.tables[span.table_index].keep_strings:
            strings = span.searcher(processes, Mode(BackEnd.KERNEL)).strings(as_ids(ids), [])
            texts = (string.decode(errors="backslashreplace") for string in strings.numpy())
            labels = [text or key for text, key in zip(texts, labels, strict=True)]
        lines = (
            f"{text.translate(_ESCAPES)}\t{n}\n" for text, n in zip(labels, counts, strict=True)
        )
        np.savetxt(vectors := io.StringIO(), rows, "%.9g", "\t")
        files = f"projector-{number}-rows.tsv", f"projector-{number}-labels.tsv"
        contents = vectors.getvalue(), "id\tcount\n" + "".join(lines)
        _put(folder, dict(zip(files, contents, strict=True)), processes)
        if len(ids):  # the projector fails on a file without rows
            config += _ENTRY.format(json.dumps(name, ensure_ascii=False), *files)
    _put(folder, {_CONFIG: config}, processes)


def _put(folder: str, texts: dict[str, str], processes: Processes) -> None:
    with processes.together():
        for name, text in texts.items() if processes.is_chief else ():
            with tf.io.gfile.GFile(tf.io.gfile.join(folder, name), "w") as file:
                file.write(text)


def _most_frequent(
    pieces: Iterable[tuple[np.ndarray, np.ndarray]], count: int, processes: Processes
) -> tuple[np.ndarray, np.ndarray]:
    """Returns so many ids of all the processes' pieces, and their counts. Lower ids win ties."""
    best = np.zeros([0, 2], np.int64)
    for ids, counts in pieces:
        if len(best) == count:  # so that most pieces need hardly any sorting
            last_id, least = best[-1]
            enters = (counts > least) | ((counts == least) & (ids < last_id))
            ids, counts = ids[enters], counts[enters]
        best = _first(count, np.concatenate([best, np.stack([ids, counts], 1)]))
    marked = np.pad(best, [(0, 0), (0, 1)], constant_values=1)  # to tell them from padding
    marked = np.pad(marked, [(0, 1), (0, 0)])
    gathered = np.concatenate(processes.gather_matrices([tf.constant(marked)], same_size=False))
    ids, counts = _first(count, gathered[gathered[:, 2] == 1, :2]).T
    return ids, counts


def _first(count: int, pairs: np.ndarray) -> np.ndarray:
    return pairs[np.lexsort((pairs[:, 0], -pairs[:, 1]))[:count]]
