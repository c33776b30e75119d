"""Run a script once for each rank of a process group."""

import subprocess
import sys


def run_ranks(arguments, count, store, seconds):
    """Run `python ARGUMENTS RANK STORE`, and require every rank to succeed in time."""
    ranks = [subprocess.Popen([sys.executable, *arguments, str(n), store]) for n in range(count)]
    try:
        codes = [rank.wait(seconds) for rank in ranks]
        assert codes == [0] * count, codes
    finally:
        for rank in ranks:
            rank.kill()
