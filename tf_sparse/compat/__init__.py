"""Wraps every private name of Keras and TensorFlow, every patch and every look at the stack."""

from tf_sparse.compat import required

required.check()
