"""What the API reference lists, and the examples in its docstrings."""

import doctest
import functools
import inspect
import pkgutil
import re
from pathlib import Path

PAGES = sorted(Path(__file__).parents[2].glob("docs/reference/*.rst"))
_ENTRY = re.compile(
    r"^\.\. auto(?:class|function):: ([\w.]+)(\(\))?\n(?: +:members:(.*?)$(?!\n ))?", re.M | re.S
)
_GOES_ON = "This goes on from the class's example"


def _entries():
    for page in PAGES:
        for name, hides_arguments, members in _ENTRY.findall(page.read_text()):
            yield name, bool(hides_arguments)
            yield from ((f"{name}.{member}", False) for member in re.findall(r"\w+", members))


LISTED = {name: pkgutil.resolve_name(name) for name, _ in _entries()}
# The classes whose objects users are given, and so whose constructors are private.
HANDED_OUT = {name for name, hides_arguments in _entries() if hides_arguments}


def docstring_of(name):
    """Returns the object's own docstring, and never one that it inherits from Keras."""
    return inspect.cleandoc(LISTED[name].__doc__ or "")


def function_of(name):
    """Returns the function behind a listed function, method or property, or else the class."""
    listed = LISTED[name]
    if isinstance(listed, functools.cached_property):
        return listed.func
    return listed.fget if isinstance(listed, property) else listed


def run(docstring, title, names):
    """Runs a docstring's examples among these names, and raises with a report if one fails."""
    test, report = doctest.DocTestParser().get_doctest(docstring, names, title, None, 0), []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, None, report.append, False)
    assert attempted and attempted == len(test.examples), f"{title} has no example, or skips one."
    assert not failed, "".join(report)
    return test.globs


def run_examples(name):
    """Runs a listed object's example with nothing imported, and then any that go on from it."""
    names = run(docstring_of(name), name, {})
    for member in LISTED:
        if member.startswith(f"{name}.") and goes_on(member):
            run(docstring_of(member), member, names)


def goes_on(name):
    """Whether a member's example needs the names that its class's example has made."""
    return _GOES_ON in docstring_of(name)
