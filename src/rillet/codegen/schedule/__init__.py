"""Passes over a lowered program: bands, tiles, packed weights and the arena."""
