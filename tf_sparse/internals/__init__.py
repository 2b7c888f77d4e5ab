"""Every use of a private name of Keras or TensorFlow, behind names of our own."""

from tf_sparse.internals import required

required.check()
