"""Exact, fast training of large embeddings in TensorFlow and Keras 3."""

from sys import modules as _modules

from tf_sparse.command import startup as _startup  # noqa: F401
from tf_sparse.ops import installation as _installation  # noqa: F401

# isort: split
from tf_sparse import callbacks, distribute
from tf_sparse.layers.collection import DistEmbeddingCollection
from tf_sparse.layers.dynamic import DynamicEmbedding
from tf_sparse.layers.embedding import DistEmbedding
from tf_sparse.layers.feature import Feature
from tf_sparse.layers.sampled_softmax import sampled_softmax_loss
from tf_sparse.ops.merge import deduplicate
from tf_sparse.optimizers.loss_scale import LossScaleOptimizer
from tf_sparse.optimizers.rules.adagrad import SparseAdagrad
from tf_sparse.optimizers.rules.adam import SparseAdam
from tf_sparse.optimizers.rules.ftrl import SparseFtrl
from tf_sparse.optimizers.rules.sgd import SparseSGD
from tf_sparse.saving.checkpoint_reader import read_checkpoint
from tf_sparse.saving.load import load_checkpoint
from tf_sparse.saving.save import save_checkpoint
from tf_sparse.serving.changes import export_changes
from tf_sparse.serving.export import export
from tf_sparse.serving.merging import merge_changes
from tf_sparse.tables import pickles as _pickles
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import DynamicTable
from tf_sparse.tables.shard import ShardValues

__all__ = [
    "DistEmbedding",
    "DistEmbeddingCollection",
    "DynamicEmbedding",
    "DynamicTable",
    "Feature",
    "LossScaleOptimizer",
    "ShardValues",
    "SparseAdagrad",
    "SparseAdam",
    "SparseFtrl",
    "SparseSGD",
    "Table",
    "callbacks",
    "deduplicate",
    "distribute",
    "export",
    "export_changes",
    "load_checkpoint",
    "merge_changes",
    "read_checkpoint",
    "sampled_softmax_loss",
    "save_checkpoint",
]

_pickles.register(_modules[__name__], callbacks, distribute)
