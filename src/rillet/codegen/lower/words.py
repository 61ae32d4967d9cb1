"""The operands of a dot instruction, seen as words that each pack a few narrow integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rillet.codegen.ir.buffers import View
from rillet.ops.views import with_dim


def as_words(view: View, axis: int, count: int) -> View | None:
    """Each `count` neighbours along `axis` as one integer. None unless they lie together, in whole words."""
    steps = [*view.strides[:axis], *view.strides[axis + 1 :], view.offset]
    if view.strides[axis] != 1 or any(step % count != 0 for step in steps):
        return None
    return replace(
        view,
        dtype=np.dtype(f"i{view.dtype.itemsize * count}"),
        shape=with_dim(view.shape, axis, view.shape[axis] // count),
        strides=with_dim(tuple(stride // count for stride in view.strides), axis, 1),
        offset=view.offset // count,
    )


def weights_as_words(view: View, axis: int, count: int) -> View:
    together = np.ascontiguousarray(np.moveaxis(view.elements(), axis, -1))
    return View.constant(np.moveaxis(together.view(f"i{count}"), -1, axis))
