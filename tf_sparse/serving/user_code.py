"""Finds the code that a user's function runs, and the values that this code reads."""

import contextlib
import inspect
from collections.abc import Iterator
from dis import Instruction, get_instructions
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = ("builtins", "keras", "numpy", "tensorflow", "tf_sparse")
_MUTATORS = {"add", "append", "extend", "insert", "pop", "setdefault", "update"}


def is_users(definition: object) -> bool:
    return (getattr(definition, "__module__", None) or "").split(".")[0] not in _LIBRARIES


def function_of(value: object) -> FunctionType | None:
    """Returns the user's function behind a method, a property or a decorator, if there is one."""
    if isinstance(value, property):
        value = value.fget
    if not callable(value) or isinstance(value, type):
        return None
    found = inspect.unwrap(getattr(value, "__func__", value))
    return found if isinstance(found, FunctionType) and is_users(found) else None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of each function, lambda and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


class UserCode:
    """Some functions, and those of their modules and of `owner`'s class that they call.

    Attributes:
        instructions: Their bytecode. Comments, docstrings and the names of locals do not count.
        words: The attributes and the strings that they mention.
    """

    def __init__(self, owner: object) -> None:
        self.instructions: list[object] = []
        self.words: set[str] = set()
        self._owner = owner
        self._seen: set[FunctionType] = set()
        self._read: dict[str, object] = {}
        self._written: set[str] = set()

    @property
    def values(self) -> dict[str, object]:
        """The outside values that the functions read, by name, less state that they also write."""
        return {name: value for name, value in self._read.items() if name not in self._written}

    def add(self, function: FunctionType) -> None:
        """Takes in a function, and those that it calls."""
        if function in self._seen:
            return
        self._seen.add(function)
        codes = list(_with_inner(function.__code__))
        steps = [step for code in codes for step in get_instructions(code)]
        for code in codes:
            constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
            constants = [None if c is function.__doc__ else c for c in constants]
            self.instructions += [code.co_code, code.co_names, constants]
            self.words |= {*code.co_names, *(c for c in constants if isinstance(c, str))}
        self.instructions += [function.__defaults__, function.__kwdefaults__]
        stores = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
        self._written |= {step.argval for step in steps if step.opname in stores}
        mutates = any(s.opname == "STORE_SUBSCR" or str(s.argval) in _MUTATORS for s in steps)
        for name, value in self._reads(function, steps):
            if called := function_of(value):
                self.add(called)
            elif not (mutates and isinstance(value, list | dict | set)):
                self._read[name] = value

    def _reads(self, function: FunctionType, steps: list[Instruction]) -> Iterator[tuple[str, Any]]:
        """Yields the closure's variables, the globals and the owner's attributes that it reads."""
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # if it has no value yet
                yield name, cell.cell_contents
        classes = [kind for kind in type(self._owner).__mro__ if is_users(kind)]
        for step in steps:
            name = step.argval
            if step.opname == "LOAD_GLOBAL" and name in function.__globals__:
                value = function.__globals__[name]
                if not function_of(value) or value.__module__ == function.__module__:
                    yield name, value
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                holders = [*reversed(classes), self._owner]
                yield from ((name, vars(h)[name]) for h in holders if name in vars(h))
