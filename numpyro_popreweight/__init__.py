"""Each event's posterior given the fitted population, for NumPyro and ArviZ."""

import lazy_loader

# The public names are in __init__.pyi. They load on first use, so that `popreweight --help` need not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
