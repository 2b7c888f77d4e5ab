"""Settings that an earlier release pickled name these classes in this module."""

from tf_sparse.cluster.compression import Float16, Threshold, TopK

__all__ = ["Float16", "Threshold", "TopK"]
