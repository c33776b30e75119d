"""The optimizer's `state`: one flat dict of arrays, which `mx.compile` can capture."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from optfactory.backends.traced import TracedUpdate, adjustable
from optfactory.errors import ArgumentError, StateError

TWO_OWNERS = "The recipe's schedule sets it, and other code wrote to it. Keep one."
MARK = "reading"
"""An entry that only a run which release 0.1.0 would have laid out otherwise has."""


def dtype_named(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


def evaluate(array: mx.array) -> bool:
    """Evaluate an array, and say whether that could be done: under `mx.compile` it cannot."""
    try:
        mx.eval(array)
    except ValueError:
        return False
    return True


class Entries(dict[str, Any]):
    """A dict that passes each write through `screen`, since a compiled step cannot object to one.

    `mx.compile` itself writes past these methods.
    """

    def __init__(self, screen: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self._screen = screen

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __ior__(self, other: Any) -> "Entries":  # type: ignore[override,misc]
        self.update(other)
        return self

    def update(self, *others: Any, **named: Any) -> None:
        super().update(self._screen(dict(*others, **named)))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class State:
    """Translates between the traced engine's arrays and numbers, and the dict `entries`.

    Updating a scalar costs MLX as much as updating a small tensor, so `entries` leaves out all
    that is known without it: counters that the recipe keeps at 0, update counts that equal `step`,
    and numbers such as `beta1` that have the recipe's value. An entry joins when that stops being
    so, which makes MLX trace each compiled step again. None ever leaves.
    """

    def __init__(self, update: TracedUpdate, marked: bool) -> None:
        self.entries = Entries(self._screened)
        self._array_keys: dict[str, str] = {}
        self.start(update, marked)

    def start(self, update: TracedUpdate, marked: bool) -> None:
        """Make new arrays for this update, in the dict that compiled steps have captured."""
        for key in (*self._array_keys.values(), MARK):
            self.entries.pop(key, None)
        self._update, recipe = update, update.recipe
        self._numbers = adjustable(recipe)
        # `step` and `learning_rate` are MLX's names. A dot would nest under `tree_unflatten`.
        self._array_keys = {key: key.replace(".", "_") for key in update.specs}
        self._array_keys["updates"] = "step"
        self.number_keys = {name: f"option:{name}" for name in self._numbers}
        self.number_keys["lr"] = "learning_rate"
        used = {"micro_batches": recipe.accumulate > 1, "skips": update.may_skip}
        self._zeros = {key: mx.array(0) for key in used if not used[key]}
        counts = {key for key in update.counts if update.specs[key].slot == "step"}
        self._in_step = counts if recipe.accumulate == 1 else set()
        first = {
            k: mx.full(s.shape, s.initial, dtype_named(s.dtype)) for k, s in update.specs.items()
        }
        self.write(first, {} if self.entries else self._numbers)
        if marked:
            self.entries[MARK] = mx.array(1)

    def split(self, entries: Mapping[str, mx.array]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The engine's arrays and numbers."""
        known = self._zeros | dict.fromkeys(self._in_step, entries["step"])
        return (
            known | {k: entries[name] for k, name in self._array_keys.items() if name in entries},
            {name: entries.get(key, self._numbers[name]) for name, key in self.number_keys.items()},
        )

    def array(self, key: str) -> mx.array:
        """One of the engine's arrays, in its full shape."""
        known = self._zeros.get(key, self.entries["step"])
        array = self.entries.get(self._array_keys[key], known)
        return mx.broadcast_to(array, self._update.specs[key].shape)

    def joined(self, arrays: Mapping[str, mx.array], old: Mapping[str, Any]) -> dict[str, mx.array]:
        """The entries that follow `old`. A scheduled number has its value for the next update."""
        # The engine keeps a count as a scalar only while every parameter has had every gradient.
        known = {key for key in self._in_step if key not in old and not arrays[key].ndim}
        known |= self._zeros.keys()
        scheduled = self._update.scheduled(arrays)
        return {self._array_keys[key]: x for key, x in arrays.items() if key not in known} | {
            self.number_keys[name]: value for name, value in scheduled.items()
        }

    def write(self, arrays: Mapping[str, Any], numbers: Mapping[str, Any]) -> None:
        """Replace these arrays, which may be NumPy's, and these numbers."""
        dtype, entries = self._update.dtype_to_load, self.entries
        new = self.split(entries)[0] if "step" in entries else {}
        new |= {key: mx.array(x, dtype_named(dtype(key, x))) for key, x in arrays.items()}
        for key in arrays.keys() & self._update.counts:
            if new[key].ndim and mx.all(new[key] == new[key][0]):
                new[key] = new[key][0]
            if not new[key].ndim and key in self._in_step and new[key] != new["updates"]:
                dict.update(entries, {key: new[key]})
        for name, value in numbers.items():
            key = self.number_keys[name]
            joins = name == "lr" or isinstance(value, mx.array) or value != self._numbers[name]
            if joins or key in entries:
                dict.update(entries, {key: mx.array(value, dtype_named(self._update.wide))})
        self.advance(self.joined(new, entries))

    def advance(self, entries: Mapping[str, mx.array]) -> None:
        """Take over what `joined` returned."""
        dict.update(self.entries, entries)
        scheduled = [self.number_keys[name] for name in self._update.recipe.schedules]
        self._step = self.entries["step"]
        # `*=` changes an array and keeps its identity. These share its memory, and do not change.
        self._values = {key: mx.array(self.entries[key]) for key in scheduled}

    def _screened(self, written: dict[str, Any]) -> dict[str, Any]:
        """Refuse a scheduled entry, unless it comes with `step` or has its schedule's value."""
        for key in written.keys() & self.number_keys.values():
            # `mx.compile` would take a Python number for a constant.
            written[key] = mx.array(written[key], dtype_named(self._update.wide))
        if "step" not in written and written.keys() & self._values.keys():
            for name, value in self._update.scheduled(self.split(self.entries)[0]).items():
                key = self.number_keys[name]
                if key in written and not (
                    evaluate(value) and mx.allclose(written[key], value, atol=0)
                ):
                    self.show_schedules()
                    raise ArgumentError(f"state[{key!r}]: {TWO_OWNERS} To load, assign `state`.")
        return written

    def show_schedules(self) -> None:
        """Give the scheduled entries their values again, which `*=` changes before any check."""
        self.write({}, {})

    def forget_compiled(self) -> None:
        """A new entry is the one thing that makes MLX trace a compiled step again."""
        self.entries[f"retrace{len(self.entries)}"] = mx.array(0)

    def is_traced(self) -> bool:
        """Whether the entries are those that `mx.compile` has put in to trace a step."""
        return self.entries["step"] is not self._step and not evaluate(self.entries["step"])

    def check_schedules(self) -> None:
        """Undo and refuse a change in place to a scheduled entry, unless `step` was replaced."""
        if self.entries["step"] is not self._step:
            return
        for key, value in self._values.items():
            now = self.entries[key]
            if evaluate(now) and not math.isclose(float(now), float(value), rel_tol=1e-5):
                self.advance(self._values)
                raise ArgumentError(f"state[{key!r}]: {TWO_OWNERS}")

    def replace(self, entries: Mapping[str, mx.array]) -> None:
        """Take over the entries of an equal optimizer, or raise with nothing changed."""
        entries = {"skips": mx.array(0), **entries}
        shapes = {name: [self._update.specs[key].shape] for key, name in self._array_keys.items()}
        needed = shapes.keys() - self._zeros.keys() - self._in_step
        for key in (*self._update.counts, *self.number_keys.values()):
            shapes.setdefault(key, []).append(())
        ours = re.compile(rf"batch\d+[:_]|option:|({'|'.join(self.number_keys)})_")
        users = {key for key in entries.keys() - shapes.keys() - {MARK} if not ours.match(key)}
        for key in sorted({*needed, *entries} - users - {MARK}):
            if getattr(entries.get(key), "shape", None) not in shapes.get(key, ()):
                raise StateError(
                    f"The state does not fit this optimizer: {key!r} differs. Build it with the "
                    "saved run's recipe, and with the layers frozen that were when that was built."
                )
        self.write(*self.split(entries))
        self.entries.update({key: entries[key] for key in users})
