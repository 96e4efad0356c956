"""Tells the user's code from that of libraries, and finds the variables that it names."""

import enum
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from framework.envs.restore.nodes import Variable

#: The packages whose environments and wrappers are known to hide no state.
KNOWN_PACKAGES = ("gymnasium", "ale_py", "framework")
# The modules of the standard library whose objects hold only data.
_PLAIN_MODULES = ("builtins", "types", "collections", "argparse", "abc", "typing")


class UserCode:
    """The user's classes and functions that an environment and its wrappers lead to.

    Attributes:
        functions: Those functions, and the methods of those classes.
        variables: The attributes of those classes, and the globals that the functions name, each
            under `Owner::name`.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.functions: list[FunctionType] = []
        self.variables: dict[str, Variable] = {}
        self._packages = {package_of(type(layer)) for layer in layers} - set(KNOWN_PACKAGES)
        starts: list[Any] = list(map(type, layers))
        for part in [part for layer in layers for part in vars(layer).values()]:
            part = part.func if type(part) is functools.partial else part
            starts.append(part if type(part) is FunctionType else type(part))
        self._search(deque(starts))

    def includes(self, code: Any) -> bool:
        """Whether a class, function or module is of a layer's package, or of no installed one."""
        package = package_of(code)
        if package in self._packages or package == "__main__":
            return True
        if package in sys.stdlib_module_names or package in KNOWN_PACKAGES:
            return False
        file = getattr(sys.modules.get(_module_of(code)), "__file__", None)
        return bool(file) and not re.search(r"/(site|dist)-packages/", str(file))

    def _search(self, pending: deque[Any]) -> None:
        seen = set()
        while pending:
            code = pending.popleft()
            if id(code) in seen or not self.includes(code):
                continue
            seen.add(id(code))
            if isinstance(code, FunctionType):
                self.functions.append(code)
            pending += getattr(code, "__bases__", ())
            for owner, name in self._named_by(code):
                value = vars(owner)[name]
                if type(value) in (staticmethod, classmethod, property):
                    value = value.fget if isinstance(value, property) else value.__func__
                if issubclass(type(value), type | FunctionType):
                    pending.append(value)
                elif not (name.startswith("__") or isinstance(owner, enum.EnumType)):
                    self.variables[f"{owner.__name__}::{name}"] = Variable(owner, name)

    def _named_by(self, code: Any) -> list[tuple[Any, str]]:
        """The owner and name of each attribute of a class, or each global of a function."""
        if isinstance(code, type):
            return [(code, name) for name in vars(code)]
        names = list(_names_in(code.__code__))
        used = (code.__globals__.get(name) for name in names)
        modules = [sys.modules.get(code.__module__)]
        modules += [m for m in used if type(m) is ModuleType and self.includes(m)]
        return [(m, name) for m in modules if m for name in names if name in vars(m)]


def package_of(code: Any) -> str:
    return _module_of(code).partition(".")[0]


def holds_resources(cls: type) -> bool:
    """Whether a class is a file, lock, thread, logger or the like, which belongs to its process."""
    package = package_of(cls)
    return package in sys.stdlib_module_names and package not in _PLAIN_MODULES


def _module_of(code: Any) -> str:
    return str(code.__name__ if type(code) is ModuleType else getattr(code, "__module__", ""))


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)
