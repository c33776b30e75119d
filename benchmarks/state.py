"""Save and load Adam's state for 25M parameters, beside torch.save and torch.load.

    python benchmarks/state.py [--rounds N] [--folder FOLDER]

Each round saves to a new file, then over it, where only save_state waits for the disk.
Loads read from the page cache, and include `load_state_dict`.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import optfactory as of

MODELS = {"100 x 250,000": (100, 250_000), "2,000 x 12,500": (2_000, 12_500)}


def measure(count, size, folder, rounds):
    params = [torch.nn.Parameter(torch.zeros(size)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn(size)
    ours, peer = of.build("adam", params), torch.optim.Adam(params)
    ours.step()
    peer.step()
    own, theirs = folder / "own", folder / "theirs"
    jobs = {
        "save_state": lambda: of.save_state(ours, own),
        "torch.save": lambda: torch.save(peer.state_dict(), theirs),
        "save_state, over": lambda: of.save_state(ours, own),
        "torch.save, over": lambda: torch.save(peer.state_dict(), theirs),
        "load_state": lambda: of.load_state(ours, own),
        "torch.load": lambda: peer.load_state_dict(torch.load(theirs)),
    }
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
        for path in (own, theirs):
            path.unlink()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows = {name: measure(*model, Path(folder), args.rounds) for name, model in MODELS.items()}
    jobs = list(next(iter(rows.values())))
    print(f"| Tensors x values | {' | '.join(jobs)} |\n|---|{'--:|' * len(jobs)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{seconds * 1e3:.0f} ms' for seconds in row.values())} |")
