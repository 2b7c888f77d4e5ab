"""Every use of a private name of Keras or TensorFlow, behind names of our own."""

from tf_sparse.compat import required

required.check()
