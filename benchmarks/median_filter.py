"""A traced median filter against the same function in NumPy, on a second of audio."""

import timeit
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import rillet


def median_filter(x, taps):
    return np.median(sliding_window_view(x, taps), -1)


def main():
    x = np.random.default_rng(0).standard_normal(48_000, np.float32)
    for taps in (5, 15, 31, 33):  # up to 32 go through a sorting network
        program = rillet.trace(lambda x, taps=taps: median_filter(x, taps), {"x": "T"}).compile()
        runs = partial(median_filter, x, taps), partial(program.run, {"x": x})
        assert np.array_equal(runs[0](), runs[1]()["output"])
        theirs, ours = np.min([[timeit.timeit(run, number=1) for run in runs] for _ in range(7)], 0)
        print(f"{taps:2} taps: {ours * 1e6:7.0f} us, {theirs / ours:5.1f} times NumPy's speed")


if __name__ == "__main__":
    main()
