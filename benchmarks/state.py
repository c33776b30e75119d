"""Save and load Adam's state for 25M parameters, beside torch.save and torch.load.

    python benchmarks/state.py [--rounds N] [--folder FOLDER] [--memory]

Each job starts with an idle disk. Saving over a file, only save_state waits for the disk.
Loads read from the page cache, and torch.load includes `load_state_dict`.
`--memory` gives instead how far each job raises the resident memory, at 250M parameters, on Linux.
"""

import argparse
import ctypes
import os
import re
import statistics
import tempfile
import threading
import time
from functools import partial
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


def peak_megabytes(job):
    def read(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # Or the job would reuse memory that is freed but resident.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before = read("VmRSS")
    job()
    return f"{(read('VmHWM') - before) * 1024 / 1e6:.0f}"


def print_memory(path):
    print_head("100 tensors of 10 MB", "State, MB", "Saving, MB more", "Loading, MB more")
    params, grad = [torch.nn.Parameter(torch.zeros(2_500_000)) for _ in range(100)], None
    for param in params:
        param.grad = grad = torch.randn(param.shape) if grad is None else grad
    for code in ("int8", "bfloat16", "float32"):
        (opt := of.build("adam", params, state_dtype=code)).step()
        size = sum(x.nbytes for state in opt.state.values() for x in state.values())
        peaks = [peak_megabytes(partial(f, opt, path)) for f in (of.save_state, of.load_state)]
        print_row(code, f"{size / 1e6:.0f}", *peaks)
        path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    if args.memory:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            print_memory(Path(folder) / "own")
        raise SystemExit
    print_head("Tensors x values", "Job", "optfactory, ms", "PyTorch, ms", "Ratio")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name, model in MODELS.items():
            for job, (own, peer) in measure(*model, Path(folder), args.rounds).items():
                print_row(name, job, f"{own * 1e3:.0f}", f"{peer * 1e3:.0f}", f"{own / peer:.2f}x")
