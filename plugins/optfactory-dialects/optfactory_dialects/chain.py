"""Turn schedulers that each change the value that the others left into one `sequence`."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import optfactory as of
from optfactory.errors import ArgumentError

Section = dict[str, Any]

_MAX_PHASES = 100
_OVERLAP = (
    "Two schedulers change one value over the same steps, in a way that a recipe cannot follow. "
    "Let each begin where the one before it ends."
)
_TOO_MANY = f"A recipe's schedule has at most {_MAX_PHASES} phases, and these need more."


class Clock(NamedTuple):
    """A scheduler steps once in `period` micro-batches, and `accumulate` of them make an update."""

    period: int
    accumulate: int

    def step_at(self, update: int) -> int:
        """The step in force for an update's last micro-batch."""
        return ((update + 1) * self.accumulate - 1) // self.period

    def update_at(self, step: int) -> int:
        """The first update that sees this step."""
        return step * self.period // self.accumulate

    @property
    def step_length(self) -> int:
        return max(self.period // self.accumulate, 1)

    @property
    def stride(self) -> int:
        return max(self.accumulate // self.period, 1)


@dataclass(frozen=True)
class Piece:
    """Over the steps from `begin` up to `end`, multiplies the part of a value above `floor`.

    The factor is the schedule `shape`, from `start` to `final`, and changes once in `every` steps.
    A piece with a `restart` multiplies that value, whatever was left to it.
    """

    clock: Clock
    begin: int
    end: int
    shape: Section = field(default_factory=lambda: {"name": "constant"})
    start: float = 1.0
    final: float | None = None
    floor: float = 0.0
    every: int = 1
    restart: float | None = None

    def position(self, update: int) -> int:
        """The last of its own steps that this update has seen, or -1."""
        return max(min(self.clock.step_at(update), self.end - 1) - self.begin, -1)

    def next_change(self, position: int) -> float:
        step = self.begin + (position // self.every + 1) * self.every
        return self.clock.update_at(step) if step < self.end else math.inf

    def turn(self, position: int) -> tuple[int, int]:
        """When it next acts. Steps by iteration precede those by epoch, but not at the start."""
        time = max((self.begin + position + 1) * self.clock.period, self._changing[0])
        return time, time and self.clock.period

    def overlaps(self, other: "Piece") -> bool:
        (first, last), (others_first, others_last) = self._changing, other._changing
        return max(first, others_first) <= min(last, others_last)

    @property
    def _changing(self) -> tuple[int, int]:
        """The first and the last micro-batch before which it changes the value."""
        waits = self.start == 1 and self.restart is None
        return (self.begin + waits) * self.clock.period, (self.end - 1) * self.clock.period

    def height(self, value: float, position: int) -> float:
        """What the factor multiplies, if the piece has brought the value here."""
        if position < 0 or self.restart is not None:
            return (value if self.restart is None else self.restart) - self.floor
        factor = self._factor.lr_at(position)
        return (value - self.floor) / factor if factor else 0.0

    def advance(self, value: float, old: int, new: int) -> float:
        if new == old:
            return value
        return float(self.floor + self.height(value, old) * self._factor.lr_at(new))

    def curve(self, height: float) -> Section:
        ends = {} if self.final is None else {"min_lr": self.floor + height * self.final}
        return self.shape | ends | {"start_value": self.floor + height * self.start}

    @cached_property
    def _factor(self) -> Any:
        schedule = self.shape | ({} if self.final is None else {"min_lr": self.final})
        return of.load_recipe(
            {"optimizer": {"name": "sgd", "lr": self.start}, "schedule": schedule}
        )


def chained(pieces: list[Piece], value: float) -> Section:
    """Return the schedule that the pieces make of this value. In each phase, at most one moves."""
    if len(pieces) > _MAX_PHASES:
        raise ArgumentError(_TOO_MANY)
    for piece, other in permutations(pieces, 2):
        # Plain factors give the same product in any order, and these do not.
        if piece.restart is not None or (piece.floor and piece.clock.accumulate > 1):
            if piece.overlaps(other):
                raise ArgumentError(_OVERLAP)
    phases: list[Section] = []
    positions, update = [-1] * len(pieces), 0
    while len(phases) < _MAX_PHASES:
        value, positions = _advance(pieces, positions, value, update)
        changes = [piece.next_change(at) for piece, at in zip(pieces, positions, strict=True)]
        first, others = (sorted(changes) + [math.inf] * 2)[:2]
        phase: Section = {"name": "constant", "start_value": value}
        until = first
        if first < others:
            piece, at = pieces[index := changes.index(first)], positions[index]
            if at >= 0 and update % piece.clock.step_length == 0:
                until = min(others, piece.clock.update_at(piece.end))
                phase = _moving(piece, piece.height(value, at), at)
        if phase["start_value"] < 0:
            break
        if until == math.inf:
            return {"name": "sequence", "phases": [*phases, phase]}
        phases.append(phase | {"steps": int(until) - update})
        update = int(until)
        value, positions = _advance(pieces, positions, value, update - 1)
    raise ArgumentError(_OVERLAP)


def _advance(
    pieces: list[Piece], positions: list[int], value: float, update: int
) -> tuple[float, list[int]]:
    """Take the steps up to this update. Return the value, and each piece's position."""
    reached = [piece.position(update) for piece in pieces]
    moves = zip(pieces, positions, reached, strict=True)
    for piece, old, new in sorted(moves, key=lambda move: move[0].turn(move[1])):
        value = piece.advance(value, old, new)
    return value, reached


def _moving(piece: Piece, height: float, position: int) -> Section:
    clock = {"step_length": piece.clock.step_length, "stride": piece.clock.stride}
    return piece.curve(height) | clock | {"offset": piece.shape.get("offset", 0) + position}
