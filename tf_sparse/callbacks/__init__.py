"""Keras callbacks that know of sharded tables."""

from tf_sparse.callbacks.backup import BackupAndRestore
from tf_sparse.callbacks.model_checkpoint import ModelCheckpoint

__all__ = ["BackupAndRestore", "ModelCheckpoint"]
