"""Every public callable has a valid numpydoc docstring."""

import importlib
import inspect
import sys

import pytest
from numpydoc.validate import validate

PACKAGES = ["resolvent", *(f"resolvent.{name}" for name in ("distributed", "learn", "mismatch", "nn", "testing"))]
# Optional: a summary on the second line, an extended summary, See Also, and types that follow the default's spelling.
IGNORED_CHECKS = {"GL01", "GL02", "ES01", "SA01", "SS06", "RT02", "PR08", "RT04"}


def list_public_callables():
    """Return the qualified names of the exported callables, and of the methods that their classes introduce."""
    names = []
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            member = getattr(package, name)
            if callable(member):
                names.append(f"{package.__name__}.{name}")
            if inspect.isclass(member):
                names += [f"{package.__name__}.{name}.{method}" for method in list_new_methods(member)]
    return names


def list_new_methods(cls):
    """Return the public methods of `cls` that override nothing; an override inherits its documentation."""
    return [
        name
        for name, member in vars(cls).items()
        if inspect.isfunction(member)
        and not name.startswith("_")
        and not any(hasattr(base, name) for base in cls.__mro__[1:])
    ]


def find_docstring_errors(name):
    is_method = name.rsplit(".", 1)[0] not in PACKAGES
    ignored = IGNORED_CHECKS | ({"EX01"} if is_method else set())
    return [f"{code}: {message}" for code, message in validate(name)["errors"] if code not in ignored]


@pytest.mark.parametrize("name", list_public_callables())
def test_docstring_is_valid(name):
    assert find_docstring_errors(name) == []


if __name__ == "__main__":
    for name in list_public_callables():
        owner = eval(name, {"resolvent": sys.modules["resolvent"]})
        if any(word in f"{name} {owner.__module__}" for word in sys.argv[1:] or [""]):
            for error in find_docstring_errors(name):
                print(name, error[:150])
