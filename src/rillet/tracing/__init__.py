"""Operators and whole models written in NumPy."""
