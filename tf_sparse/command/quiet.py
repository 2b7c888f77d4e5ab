"""Keeps TensorFlow's own log out of a command's output, unless TF_CPP_MIN_LOG_LEVEL asks for it.

TensorFlow logs while it is imported, and Python imports the package before it runs `__main__`. So
the package imports this module first. At that time `sys.argv` is "-m" and the command's arguments.
"""

import os
import sys

_is_command = len(sys.argv) > 1 and sys.argv[0] == "-m"
if _is_command and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tf_sparse":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
