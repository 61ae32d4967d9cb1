"""The table that the rules for integer arithmetic register in."""

from rillet.graph import Rules

rewrite = Rules()
