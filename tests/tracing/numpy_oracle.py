"""Runs a function on plain arrays and as a traced model, and insists on the same dtypes, shapes and values."""

import warnings

import numpy as np

import rillet

_TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-11}


def flattened(results):
    """Real arrays, with each complex one as its two parts."""
    if isinstance(results, tuple | list):
        return [part for result in results for part in flattened(result)]
    return [results.real, results.imag] if np.iscomplexobj(results) else [results]


def on_plain_arrays(function, arrays):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [np.array(y) for y in flattened(function(**{name: x.copy() for name, x in arrays.items()}))]


def traced(function, arrays, symbols=None):
    """`symbols` maps the sizes that are to be symbolic to their names."""
    facts = {
        name: ",".join([*(str((symbols or {}).get(size, size)) for size in x.shape), x.dtype.name])
        for name, x in arrays.items()
    }
    return rillet.trace(lambda **inputs: tuple(flattened(function(**inputs))), facts)


def assert_same(actual, expected, what=""):
    assert len(actual) == len(expected), what
    for y, wanted in zip(actual, expected, strict=True):
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape), what
        if y.dtype.kind == "f":
            tolerance = _TOLERANCES[y.itemsize]
            np.testing.assert_allclose(y, wanted, tolerance, tolerance, err_msg=str(what))
        else:
            np.testing.assert_array_equal(y, wanted, err_msg=str(what))


def check(function, arrays, symbols=None, *, compiled=False, what=""):
    model = traced(function, arrays, symbols)
    if compiled:
        program = model.compile()
        assert program.host_ops == []
    results = program.run(arrays) if compiled else model.recipe.evaluate(arrays)
    assert_same(list(results.values()), on_plain_arrays(function, arrays), what)
