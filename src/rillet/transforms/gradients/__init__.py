"""Reverse-mode gradients. They are made of core operators, so they compile and save like any other graph.

Importing this package registers the rules.
"""

from rillet.transforms.gradients import combining, contractions, control, movement, pointwise  # noqa: F401
from rillet.transforms.gradients.backward import pull_back
from rillet.transforms.gradients.graphs import vjp

__all__ = ["pull_back", "vjp"]
