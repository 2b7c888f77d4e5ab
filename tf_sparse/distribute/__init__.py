"""Training on several devices and machines."""

from tf_sparse.cluster.compression import Float16, Threshold, TopK
from tf_sparse.distribute.strategy import MultiWorkerMirroredStrategy
from tf_sparse.parameter_server.trainer import ParameterServerTrainer

__all__ = ["Float16", "MultiWorkerMirroredStrategy", "ParameterServerTrainer", "Threshold", "TopK"]
