"""Faiss's exact search, in a process without TensorFlow."""

from collections.abc import Callable

import faiss

from benchmarks.common.workloads import Search


def flat_index(_: str, search: Search) -> Callable[[int], object]:
    index, batches = faiss.IndexFlatIP(search.width), search.query_batches()
    index.add(search.vectors())
    return lambda batch: index.search(batches[batch], search.k)
