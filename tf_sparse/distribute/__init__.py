"""Training on several devices and machines."""

from tf_sparse.distribute.strategy import MultiWorkerMirroredStrategy

__all__ = ["MultiWorkerMirroredStrategy"]
