"""`voxtile.spconv` and each of its modules, under spconv's names."""

import importlib
import pkgutil
import sys

import voxtile.spconv

# With every module entered here, none is loaded a second time under its other name.
for _found in pkgutil.walk_packages(voxtile.spconv.__path__, "voxtile.spconv."):
    sys.modules[_found.name.removeprefix("voxtile.")] = importlib.import_module(_found.name)
sys.modules[__name__] = voxtile.spconv
