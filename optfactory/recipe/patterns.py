"""Refuse a regular expression that would backtrack for too long on a model's names.

`re` has no time limit and cannot be interrupted from a thread. So an expression that is not plainly
quick is tried first in a child process, which can be killed. The `regex` package's timeout would
not do: it leaves out compiling, where nested counts such as `(a{1000}){1000}` are written out.
"""

import json
import re
import sys
from collections.abc import Sequence

from optfactory.errors import ArgumentError, shown

SECONDS = 5.0
_TRIAL = "import json, re, sys; p, names = json.load(sys.stdin); [re.search(p, n) for n in names]"


def check_finishes(pattern: str, names: Sequence[str]) -> None:
    """Raise unless searching all the names ends in time."""
    # In a frozen application, sys.executable is the application and not Python.
    if _is_quick(pattern, names) or getattr(sys, "frozen", False) or not sys.executable:
        return
    import subprocess

    command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _TRIAL]
    try:
        subprocess.run(command, input=json.dumps([pattern, names]).encode(), timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise ArgumentError(
            f"{shown(pattern)} was still backtracking after {SECONDS:g} seconds. "
            "Simplify its repeats, or select with `match`."
        ) from None


def _is_quick(pattern: str, names: Sequence[str]) -> bool:
    """Whether there are few ways to match, counting every repeat and every choice as one."""
    # A repeated group has no such bound. In verbose mode, spaces or a comment could hide one.
    if re.search(r"\)[*+{\s#]", pattern):
        return False
    longest = max(map(len, names), default=0)
    repeats, choices = sum(map(pattern.count, "*+{")), sum(map(pattern.count, "?|"))
    return bool((longest + 1) ** repeats * 2**choices <= 50_000)
