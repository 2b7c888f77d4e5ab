"""Training on several devices and machines."""

from tf_sparse.distribute.strategy import MultiWorkerMirroredStrategy
from tf_sparse.distribute.trainer import ParameterServerTrainer

__all__ = ["MultiWorkerMirroredStrategy", "ParameterServerTrainer"]
