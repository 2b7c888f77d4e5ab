"""Weights that an earlier release pickled name this module and this function."""

from tf_sparse.storage.shard import shard_values as _shard_values

__all__ = ["_shard_values"]
