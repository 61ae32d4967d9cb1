"""Fits the approximations of `rillet.codegen.cpu.mathlib` and rewrites its `coefficients.py`.

Each is a near-minimax P(t) / Q(t) in relative error: linearised least squares on Chebyshev nodes, reweighted by
the previous round's denominator and error (Lawson's iteration), in 80-digit arithmetic.
"""

import textwrap
from pathlib import Path

import numpy as np
from mpmath import mp

DESTINATION = Path(__file__).parents[1] / "src/rillet/codegen/cpu/mathlib/coefficients.py"
NODES, ROUNDS = 96, 14
TURN_BITS = 1200


def horner(coefficients, t):
    return coefficients[0] + t * horner(coefficients[1:], t) if coefficients else 0


def fit(function, low, high, degrees, at_zero=None):
    """P, Q and the largest relative error. Q(0) is 1, and P(0) is `at_zero` if that is given."""
    nodes = [low + (high - low) * (1 - mp.cospi((i + mp.mpf(0.5)) / NODES)) / 2 for i in range(NODES)]
    values = [function(t) for t in nodes]
    fixed = [] if at_zero is None else [mp.mpf(at_zero)]
    columns = [[t**n / y for t, y in zip(nodes, values, strict=True)] for n in range(len(fixed), degrees[0] + 1)]
    split = len(columns)
    columns += [[-(t**n) for t in nodes] for n in range(1, degrees[1] + 1)]
    wanted = [1 - sum(fixed) / y for y in values]
    emphasis, q = [1] * NODES, [1]
    for _ in range(ROUNDS):
        weights = [w / horner(q, t) ** 2 for w, t in zip(emphasis, nodes, strict=True)]
        weighted = [[w * c for w, c in zip(weights, column, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
        solution = list(mp.lu_solve(normal, mp.matrix([mp.fdot(a, wanted) for a in weighted])))
        p, q = fixed + solution[:split], [1, *solution[split:]]
        errors = [abs(horner(p, t) / horner(q, t) / y - 1) for t, y in zip(nodes, values, strict=True)]
        worst = max(errors)
        emphasis = [w * error / worst for w, error in zip(emphasis, errors, strict=True)]
    return p, q, worst


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def approximations():
    """Name, meaning, function, interval, the degrees of P and Q by width, and the exact value at 0."""
    half_ln2 = mp.ln2 / 2 * 1.001
    yield "EXP", "exp(t)", mp.exp, (-half_ln2, half_ln2), {32: (5, 0), 64: (11, 0)}, 1
    tanh_half = of_square(lambda x: mp.tanh(x / 2) / x)
    yield "TANH_HALF", "tanh(x/2) / x, t = x^2", tanh_half, (0, half_ln2**2), {32: (1, 1), 64: (2, 3)}, 0.5
    yield "TANH", "tanh(x) / x, t = x^2", of_square(lambda x: mp.tanh(x) / x), (0, 81), {32: (4, 4)}, 1
    erf = of_square(lambda x: mp.erf(x) / x)
    yield "ERF", "erf(x) / x, t = x^2", erf, (0, 15), {32: (5, 5)}, None
    yield "ERF_SMALL", "erf(x) / x, t = x^2", erf, (0, 1), {64: (11, 0)}, None
    yield "ERF_TAIL", "erfc(t) exp(t^2)", lambda x: mp.erfc(x) * mp.exp(x * x), (1, 6), {64: (7, 7)}, None
    log = of_square(lambda x: 2 * (mp.atanh(x) - x) / x**3)
    yield "LOG", "2 (atanh(x) - x) / x^3, t = x^2", log, (0, 0.0295), {32: (2, 0), 64: (7, 0)}, None
    sin = of_square(lambda x: (mp.sin(x) - x) / x**3)
    yield "SIN", "(sin(x) - x) / x^3, t = x^2", sin, (0, 2.5), {32: (3, 0), 64: (7, 0)}, None


def rows(coefficients, width, indent, key=""):
    numbers = ", ".join(str(np.dtype(f"float{width}").type(float(c))) for c in coefficients)
    margin = " " * indent
    return textwrap.wrap(
        f"({numbers}),", 120, initial_indent=margin + key, subsequent_indent=margin + " " * (len(key) + 1)
    )


def main():
    mp.dps = 80
    lines = [
        '"""Written by tools/fit_coefficients.py. '
        'A polynomial has its constant term first; a pair of them is a ratio."""',
        "",
        "from rillet.graph.facts import F32, F64",
        "",
        "# fmt: off",
    ]
    for name, meaning, function, (low, high), degrees, at_zero in approximations():
        lines += ["", f"# {meaning}, for {float(low):.3g} <= t <= {float(high):.3g}", f"{name} = {{"]
        for width, degree in degrees.items():
            p, q, error = fit(function, low, high, degree, at_zero)
            lines.append(f"    # Within {float(error):.1e} before rounding.")
            if degree[1]:
                lines += [f"    F{width}: (", *rows(p, width, 8), *rows(q, width, 8), "    ),"]
            else:
                lines += rows(p, width, 4, f"F{width}: ")
        lines.append("}")
    with mp.workprec(TURN_BITS + 64):
        digits = textwrap.wrap(f"{int(mp.ldexp(1 / (2 * mp.pi), TURN_BITS)):x}", 100)
    lines += ["", "# 1 / (2 pi), in fixed point", f"TURN_BITS = {TURN_BITS}", "TURNS_PER_RADIAN = int("]
    lines += [*(f'    "{row}"' for row in digits[:-1]), f'    "{digits[-1]}",', "    16,", ")"]
    DESTINATION.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
