"""Makes the import of TensorFlow quiet and quick, if this process is one of our commands.

Python imports the package, and so TensorFlow, before it runs `__main__`. So the package imports
this module first. At that time `sys.argv` is "-m" and the command's arguments.
"""

import gc
import os
import sys

_has_arguments = len(sys.argv) > 1 and sys.argv[0] == "-m"
if _has_arguments and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tf_sparse":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Where oneDNN is on by default, it says so at any log level. No command has a use for it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    gc.disable()  # which would take a quarter of the import's time; main.py enables it again
