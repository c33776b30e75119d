"""Steps on an embedding table's sparse gradient, beside torch.optim's.

Each step gets other rows, so that a large table's are not in the cache. "Zipf" draws them as words
occur in text, so most are repeats.
"""

import itertools

import numpy as np
import torch
from harness import print_head, print_row, race

from optfactory import optim

CASES = [  # The table's rows and width, the rows in a gradient, and how they are drawn.
    (10_000, 32, 4096, "even"),
    (100_000, 32, 4096, "even"),
    (1_000_000, 32, 4096, "even"),
    (4_000_000, 32, 4096, "even"),
    (1_000_000, 32, 64, "even"),
    (1_000_000, 32, 512, "even"),
    (1_000_000, 32, 65_536, "even"),
    (1_000_000, 32, 4096, "Zipf"),
    (1_000_000, 1, 4096, "even"),
    (1_000_000, 8, 4096, "even"),
    (250_000, 128, 4096, "even"),
    (50_000, 768, 4096, "Zipf"),
]
NAMES = ("SGD", "Adagrad", "SparseAdam")


def batches(size, count, drawn):
    random = np.random.default_rng(0)
    shape = min(max(2**19 // count, 8), 1024), count
    rows = random.zipf(1.1, shape) * 7919 if drawn == "Zipf" else random.integers(size, size=shape)
    return itertools.cycle(torch.from_numpy(rows % size)[:, None])


def times(name, size, width, count, drawn):
    rows, values = batches(size, count, drawn), torch.randn(count, width)
    tables = {
        module: torch.ones(size, width, requires_grad=True) for module in (torch.optim, optim)
    }
    steps = {module: getattr(module, name)([x], lr=0.01).step for module, x in tables.items()}

    def backward(module):
        tables[module].grad = torch.sparse_coo_tensor(next(rows), values, (size, width))

    return race(steps, 0.3, backward).values()


if __name__ == "__main__":
    torch.sparse.check_sparse_tensor_invariants.disable()
    print("Microseconds a step: torch.optim, optfactory, and their ratio.")
    print_head("Table", "Rows", *NAMES)
    for size, width, count, drawn in CASES:
        found = (times(name, size, width, count, drawn) for name in NAMES)
        cells = [f"{a * 1e6:.0f}, {b * 1e6:.0f}, {a / b:.1f}x" for a, b in found]
        print_row(f"{size:,} by {width}", f"{count:,} {drawn}", *cells)
