"""Loops whose number of trips is known before the first, as a `Scan` that sees only the rows that each trip uses.

`counting` finds that number. `trips` makes the trip's own number a symbol, so that every index and size in the body
is a formula in it. `induction` finds such formulas for the carried values, and `rows` turns what they index into the
scanned inputs and stacked outputs that `scanning` builds the `Scan` from. `growth` appends to the other tensors.
"""
