"""Each event's posterior given the fitted population, for NumPyro and ArviZ."""

import importlib

import lazy_loader

# The public names are in __init__.pyi. They load on first use, so that `popreweight --help` need not import JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__:
        # ArviZ may have left NumPyro half loaded. Importing one of its submodules first would then break it.
        vars(importlib.import_module("numpyro"))
    return _load(name)
