"""The Newton-Schulz iteration, which Muon and its relatives orthogonalise with."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from optfactory.options import Choice, Count, Number, NumberRows, Option
from optfactory.rules.namespace import Array, Namespace, Values

Coefficients: TypeAlias = tuple[float, float, float]

_GROWTH = {False: 64, True: 12}
"""By whether it is in bfloat16, how much a run may magnify: three default iterations, or two."""


def newton_schulz_options() -> dict[str, Option]:
    """The options that `orthogonalised` reads."""
    return {
        "ns_coefficients": NumberRows(
            (3.4445, -4.775, 2.0315),
            "The Newton-Schulz polynomial's a, b and c, or a list with those of each iteration. "
            "The first ns_steps are used, and the last repeats.",
            items=(Number(0.0, low=-math.inf),) * 3,
            aliases=("ns_coeffs",),
        ),
        "ns_steps": Count(5, "Number of Newton-Schulz iterations.", high=99),
        "ns_dtype": Choice(
            "auto",
            "The iteration's precision. auto is bfloat16 on a GPU, else float32. "
            "float64 weights iterate in float64 unless this is bfloat16.",
            choices=("auto", "bfloat16", "float32"),
        ),
    }


def orthogonalised(xp: Namespace, x: Array, h: Values, eps: Array) -> Array:
    """Move the singular values towards 1, after dividing by the norm or at least by `eps`.

    The result is `[out, rest]` or, for a stack of layers or experts, `[matrices, out, rest]`.
    """
    rows, columns = math.prod(x.shape[h.stack :][:1]), math.prod(x.shape[h.stack + 1 :])
    stack = (math.prod(x.shape[: h.stack]),) if h.stack else ()
    x = xp.reshape(x, (*stack, rows, columns))
    norm = xp.sqrt(xp.mean(xp.mean(x * x, -1), -2) * (rows * columns)) if stack else xp.norm(x)
    is_fast = xp.is_accelerated(x) and xp.resolution(x) > 2.0**-52
    narrows = is_fast if h.ns_dtype == "auto" else h.ns_dtype == "bfloat16"
    # Staying on the Gram matrix takes more calls, which the multiplications saved must pay for.
    short, long = sorted((rows, columns))
    saves = (2 * long - 3 * short) * short**2 >= (2**30 if xp.is_accelerated(x) else 2**20)
    limit = _GROWTH[narrows] if saves else 0
    x = x / xp.maximum(norm, eps)
    x = xp.narrowed(x) if narrows else x
    for run in _runs(_each_iteration(h.ns_coefficients, h.ns_steps), limit):
        x = _iterated(xp, x, run, narrows)
    return xp.widened(x)


def _each_iteration(given: Sequence[Any], steps: int) -> list[Coefficients]:
    rows: Sequence[Any] = given if isinstance(given[0], Sequence) else [given]
    return [rows[min(step, len(rows) - 1)] for step in range(steps)]


def _runs(iterations: list[Coefficients], limit: float) -> Iterator[list[Coefficients]]:
    """Split the iterations so that no run of several magnifies by more than `limit`.

    Rounding gives a Gram matrix small negative eigenvalues, which each iteration multiplies by
    `a**2`. They would diverge, unless the next run restarted from the matrix itself. Errors add
    up where `a` is small too, so it counts as at least 3.
    """
    run: list[Coefficients] = []
    for coefficients in iterations:
        if run and math.prod(max(abs(a), 3) for a, _, _ in [*run, coefficients]) > limit:
            yield run
            run = []
        run.append(coefficients)
    if run:
        yield run


def _iterated(xp: Namespace, x: Array, run: list[Coefficients], narrows: bool) -> Array:
    """Apply `X = P X` for each `P = a I + b G + c G^2`, where `G` is the smaller Gram matrix.

    The next `G` is `P G P`, so only the first and the last product need `X`.
    """

    def rounded(x: Array) -> Array:
        return xp.narrowed(x) if narrows else x

    def add_symmetric(x: Array, a: Array, b: Array, keep: float, factor: float = 1) -> Array:
        return rounded(xp.add_product(x, a, b, keep, factor, symmetric=True))

    tall = x.shape[-2] > x.shape[-1]
    flipped = xp.matrix_transpose(x)
    gram = rounded(xp.symmetric_product(flipped, x) if tall else xp.symmetric_product(x, flipped))
    (a, b, c), *later = run
    polynomial = add_symmetric(gram, gram, gram, b, c)
    if not later:
        left, right = (x, polynomial) if tall else (polynomial, x)
        return rounded(xp.add_product(x, left, right, a))
    wide = xp.widened(polynomial)
    product = rounded(wide + a * xp.eye_like(wide))
    for coefficients in later:
        half = add_symmetric(gram, polynomial, gram, a)
        gram = add_symmetric(half, half, polynomial, a)
        a, b, c = coefficients
        polynomial = add_symmetric(gram, gram, gram, b, c)
        product = add_symmetric(product, polynomial, product, a)
    return rounded(x @ xp.matrix_transpose(product) if tall else product @ x)
