"""Reading and assigning variables, of both of TensorFlow's kinds."""

from __future__ import annotations

import operator
from collections.abc import Callable

from rillet.formats.common.tf_dialect.operators import indexing
from rillet.formats.common.tf_dialect.registry import graph_importer as importer
from rillet.formats.common.tf_dialect.values import Variable
from rillet.graph import I32, DType
from rillet.ops import Combiner, Wire, constant, shape_of


@importer("ReadVariableOp")
def read(variable: Variable) -> Wire:
    return variable.value


@importer("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(variable: Variable) -> Wire:
    return constant(True)


@importer("VariableShape")
def shape(variable: Variable, *, out_type: DType = I32) -> Wire:
    return shape_of(variable.value).astype(out_type)


@importer("ResourceGather")
def gather(variable: Variable, indices: Wire, *, batch_dims: int = 0) -> Wire:
    return indexing.gather(variable.value, indices, constant(batch_dims), batch_dims=batch_dims)


@importer("ResourceGatherNd")
def gather_nd(variable: Variable, indices: Wire) -> Wire:
    return indexing.gather_nd(variable.value, indices)


def _assignment(how: str, combine: Callable[[Wire, Wire], Wire]) -> None:
    @importer(f"Assign{how}", f"Assign{how}VariableOp")
    def assign(variable: Variable, value: Wire) -> Wire:
        return variable.assign(combine(variable.value, value))


_assignment("", lambda old, new: new)
_assignment("Add", operator.add)
_assignment("Sub", operator.sub)


def _scattering(how: str, combine: Combiner | None) -> None:
    @importer(f"Scatter{how}", f"ResourceScatter{how}")
    def scatter(variable: Variable, indices: Wire, updates: Wire) -> Wire:
        updates = updates.broadcast_to(indices.shape + variable.value.shape[1:])
        return variable.assign(indexing.scattered(variable.value, indices.unsqueeze(-1), updates, combine))

    @importer(f"ScatterNd{how}", f"ResourceScatterNd{how}")
    def scatter_nd(variable: Variable, indices: Wire, updates: Wire, *, bad_indices_policy: str = "") -> Wire:
        indexing.require_strict(bad_indices_policy)
        return variable.assign(indexing.scattered(variable.value, indices, updates, combine))


_scattering("Update", None)
_scattering("Add", "add")


@importer("StridedSliceAssign", "ResourceStridedSliceAssign")
def assign_slice(
    variable: Variable, begin: Wire, end: Wire, strides: Wire, value: Wire, *, masks: indexing.Masks
) -> Wire:
    return variable.assign(indexing.update_slice(variable.value, begin, end, strides, value, masks=masks))
