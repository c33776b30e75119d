# mypy: ignore-errors
"""The Triton kernel that turns a reading pass's results by chunk into results by parameter."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["sums_width"])
def by_row(partials, bounds, grads, sums, columns, sums_width, largest: tl.constexpr):
    """One instance adds one parameter's chunks in a fixed order, so every rank gets equal bits.

    `bounds` has each row's first chunk, and then the end. A row without a gradient gets 0.
    """
    row, k, width = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first = tl.load(bounds + row)
    end = tl.where(tl.load(grads + row) == -1, first, tl.load(bounds + row + 1))
    total = tl.zeros((256,), tl.float64)
    for start in range(first, end, 256):
        chunk = start + tl.arange(0, 256)
        x = tl.load(partials + chunk * width + k, chunk < end, 0.0)
        total = tl.where((x > total) | (x != x), x, total) if largest else total + x
    if largest:  # As integers, sizes keep their order and NaN is the largest.
        result = tl.max(tl.abs(total).to(tl.int64, bitcast=True)).to(tl.float64, bitcast=True)
    else:
        result = tl.sum(total)
    tl.store(sums + row * sums_width + tl.load(columns + k), result)
