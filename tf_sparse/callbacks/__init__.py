"""Keras callbacks that know of sharded tables."""

from tf_sparse.callbacks.backup import BackupAndRestore
from tf_sparse.callbacks.model_checkpoint import ModelCheckpoint
from tf_sparse.callbacks.table_monitor import TableMonitor

__all__ = ["BackupAndRestore", "ModelCheckpoint", "TableMonitor"]
