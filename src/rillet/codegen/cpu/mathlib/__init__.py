"""Mathematical functions as vector code that calls no library. docs/reference/numerics.md has their errors."""

from rillet.codegen.cpu.mathlib.exponentials import erf, exp, sigmoid, tanh
from rillet.codegen.cpu.mathlib.logarithms import log, power
from rillet.codegen.cpu.mathlib.trigonometry import cos, sin

__all__ = ["cos", "erf", "exp", "log", "power", "sigmoid", "sin", "tanh"]
