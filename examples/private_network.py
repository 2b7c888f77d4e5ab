"""Keeps a local cluster in a network of its own, which nothing else can reach.

TensorFlow's server listens on every interface, whatever address it is given, and runs any code that
it is sent. `python private_network.py COMMAND...` runs a command in a new network namespace that
has only a loopback interface. That needs Linux, and either root or user namespaces.
"""

import ctypes
import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

OVERRIDE = "TF_SPARSE_OPEN_PORTS"
ENTERED = "TF_SPARSE_PRIVATE_NETWORK"  # holds the name of the namespace
_NAMESPACE = "/proc/self/ns/net"
_WRAPPER = [sys.executable, os.path.abspath(__file__)]
# From sched.h, sockios.h and if.h.
_CLONE_NEWUSER, _CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x10000000, 0x40000000, 0x8914, 1


def _is_inside() -> bool:
    entered = os.environ.get(ENTERED)
    return bool(entered) and entered == os.readlink(_NAMESPACE)


@functools.cache
def _obstacle() -> str:
    """Returns why no namespace can be made, or nothing if one can."""
    trial = subprocess.run([*_WRAPPER, "true"], capture_output=True, text=True)
    return (trial.stderr.strip() or "it failed") if trial.returncode else ""


def refusal() -> str:
    """Returns why no cluster may be started on this machine, or nothing if one may."""
    if _is_inside() or os.environ.get(OVERRIDE) == "1" or not _obstacle():
        return ""
    return (
        "A local cluster listens on every network interface, and runs any code that it is sent. "
        f"No private network can be made for it here: {_obstacle()}. If you trust everyone who "
        f"can reach this machine, set {OVERRIDE}=1 to go on regardless."
    )


def wrapped(command: list[str]) -> list[str]:
    """Returns a command that runs this one in a private network, where one can be made."""
    return command if _is_inside() or _obstacle() else [*_WRAPPER, *command]


def require() -> None:
    """Raises unless this process may listen on every interface."""
    if not _is_inside() and os.environ.get(OVERRIDE) != "1":
        raise RuntimeError(refusal() or "Call private_network.enter() before starting a cluster.")


def enter() -> None:
    """Starts this program again in a private network, unless it is in one. Call it early.

    Where there can be none, it exits with a message that says how to go on regardless.
    """
    if message := refusal():
        sys.exit(message)
    command = [sys.executable, *sys.orig_argv[1:]]
    if (inside := wrapped(command)) != command:
        sys.stdout.flush()
        os.execv(inside[0], inside)


def _unshare() -> None:
    """Moves this process, which must have only one thread, to a new namespace."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET) != 0:  # which only root may do without a user namespace
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            raise OSError(f"unshare: {os.strerror(ctypes.get_errno())}")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.environ[ENTERED] = os.readlink(_NAMESPACE)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        if sys.platform != "linux":
            raise OSError("only Linux has network namespaces")
        _unshare()
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
