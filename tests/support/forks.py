"""Starts Python programs without making each import TensorFlow, which takes seconds.

A server imports TensorFlow and Keras, and forks for each program. It has started neither
TensorFlow's runtime, which a fork would break, nor imported tf_sparse. It lives in a private
network where it can, and so do all its programs, which may ask it for further ones.
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection

import private_network

ADDRESS = "TF_SPARSE_FORK_SERVER"
PRELOADED = ["tensorflow", "keras", "pytest", "hypothesis", "numpy.testing"]


class Process:
    """Like `subprocess.Popen([sys.executable, *arguments])`, with both outputs going to `stdout`.

    `fresh` starts a new interpreter after all, for what is settled when Python or TensorFlow is
    loaded. The program and all that it has started are killed when this object is dropped.
    """

    def __init__(self, arguments, stdout=None, env=None, cwd=None, fresh=False):
        self.args, self.returncode = [str(argument) for argument in arguments], None
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(address := _server_address())
            socket.send_fds(server, [b"."], [stdout.fileno() if stdout else 2])
            self._keeper = Connection(server.detach())
        environment = {**(os.environ if env is None else env), ADDRESS: address}
        self._keeper.send((self.args, environment, os.path.abspath(cwd or "."), fresh))
        self.pid = self._keeper.recv()

    def poll(self, seconds=0):
        if self.returncode is None and self._keeper.poll(seconds):
            self.returncode = self._keeper.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            _kill_group(self.pid)


_addresses = []


def _server_address():
    """Starts the server, unless this process has one or was forked by one."""
    if ADDRESS in os.environ:
        return os.environ[ADDRESS]
    if not _addresses:
        folder = tempfile.TemporaryDirectory()  # which only this user can enter
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder.name}/forks")
            listener.listen()
            command = private_network.wrapped([sys.executable, __file__, str(listener.fileno())])
            server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        atexit.register(lambda: (server.communicate(), folder.cleanup()))
        _addresses.append(address)
    return _addresses[0]


def _kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _serve(listener):
    """Returns only in a forked process, with the request that it is to run."""
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    (thrift := importlib.import_module("thrift")).apply()
    thrift.reserve_stack(_run)
    gc.enable()
    # The input closes when the process that started this one ends, however it does.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                return _keep(client)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _keep(client):
    """Forks the program, and stays to report its end or to kill it if the client goes away."""
    os.setpgid(0, 0)  # so that it outlives a signal to the tests' whole group
    (output,) = socket.recv_fds(client, 1, 1)[1]
    connection = Connection(client.detach())
    request = connection.recv()
    if (program := os.fork()) == 0:
        connection.close()
        os.setpgid(0, 0)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        return request

    def kill_when_abandoned():
        connection.poll(None)
        _kill_group(program)

    try:
        with contextlib.suppress(OSError):  # if the program was quicker
            os.setpgid(program, program)
        threading.Thread(target=kill_when_abandoned, daemon=True).start()
        connection.send(program)
        status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
        _kill_group(program)
        connection.send(status)
    finally:
        _kill_group(program)
        os._exit(0)


def _run(arguments, environment, folder, fresh):
    """Does what `python ARGUMENTS` would."""
    os.chdir(folder)
    environment[private_network.ENTERED] = os.environ.get(private_network.ENTERED, "")
    if fresh:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
