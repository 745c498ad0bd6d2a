"""Stand-ins for packages that an engine imports, but that its dispatchers never call."""

import importlib.abc
import importlib.machinery
import sys
import types


class Placeholder(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Placeholder(name, (), {})


class EmptyModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder(name, (), {})


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        pass


def provide(*names):
    """Makes these packages and their modules importable. Each name in them is an empty class."""
    sys.meta_path.insert(0, Finder(names))
