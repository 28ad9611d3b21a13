"""Figures, on matplotlib. Each draws on the axes or figure that it is given, or on a new one, and returns that.

Names are drawn as they are written: a ``$`` in one does not start mathematics.
"""

from .figures.checks import diagnostics, predictive
from .figures.events import corner, event, forest
from .figures.population import population

__all__ = ["corner", "diagnostics", "event", "forest", "population", "predictive"]
