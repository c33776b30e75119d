"""Save and load Adam's state for 25M parameters, beside torch.save and torch.load.

    python benchmarks/state.py [--rounds N] [--folder FOLDER]

Each job starts with an idle disk. Saving over a file, only save_state waits for the disk.
Loads read from the page cache, and torch.load includes `load_state_dict`.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
from harness import print_head, print_row

import optfactory as of

MODELS = {"100 x 250,000": (100, 250_000), "2,000 x 12,500": (2_000, 12_500)}
JOBS = ("save to a new name", "save over a file", "load")


def seconds(job, folder):
    """Time a job, then let what it left for later finish."""
    started = time.perf_counter()
    job()
    elapsed = time.perf_counter() - started
    for thread in threading.enumerate():
        if thread.name == "optfactory-save":
            thread.join()
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    return elapsed


def measure(count, size, folder, rounds):
    params = [torch.nn.Parameter(torch.zeros(size)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn(size)
    ours, peer = of.build("adam", params), torch.optim.Adam(params)
    ours.step()
    peer.step()
    own, theirs = folder / "own", folder / "theirs"
    saves = lambda: of.save_state(ours, own), lambda: torch.save(peer.state_dict(), theirs)
    loads = lambda: of.load_state(ours, own), lambda: peer.load_state_dict(torch.load(theirs))
    times = {job: [] for job in JOBS}
    for _ in range(rounds):
        for job, pair in zip(JOBS, (saves, saves, loads), strict=True):
            times[job].append([seconds(run, folder) for run in pair])
        own.unlink()
        theirs.unlink()
    return {job: list(map(statistics.median, zip(*times[job], strict=True))) for job in JOBS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure")
    args = parser.parse_args()
    print_head("Tensors x values", "Job", "optfactory, ms", "PyTorch, ms", "Ratio")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name, model in MODELS.items():
            for job, (own, peer) in measure(*model, Path(folder), args.rounds).items():
                print_row(name, job, f"{own * 1e3:.0f}", f"{peer * 1e3:.0f}", f"{own / peer:.2f}x")
