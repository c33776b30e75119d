"""Turn schedulers that each change the value that the others left into one `sequence`."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import optfactory as of
from optfactory.errors import ArgumentError

Section = dict[str, Any]

_MAX_PHASES = 100


class Clock(NamedTuple):
    """A scheduler steps once in `step_length` updates, or `stride` times in each."""

    step_length: int = 1
    stride: int = 1

    def step_at(self, update: int) -> int:
        return update // self.step_length * self.stride + self.stride - 1

    def update_at(self, step: int) -> int:
        """The first update that sees this step."""
        return step // self.stride * self.step_length


@dataclass(frozen=True)
class Piece:
    """Over the steps from `begin` up to `end`, multiplies the part of a value above `floor`.

    The factor is the schedule `shape`, from `start` to `final`, and changes once in `every` steps.
    A piece with a `restart` begins from that value, whatever was left to it.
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

    def height(self, value: float, position: int) -> float:
        """What the factor multiplies, if the piece has brought the value here."""
        if position < 0:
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
        if until == math.inf:
            return {"name": "sequence", "phases": [*phases, phase]}
        phases.append(phase | {"steps": int(until) - update})
        update = int(until)
        value, positions = _advance(pieces, positions, value, update - 1)
    raise ArgumentError(
        f"These need more than {_MAX_PHASES} phases of a recipe's schedule, as two that change one "
        "value over the same steps do. Let each begin where the one before it ends."
    )


def _advance(
    pieces: list[Piece], positions: list[int], value: float, update: int
) -> tuple[float, list[int]]:
    """Take the steps up to this update. Those by iteration come before those by epoch."""
    reached = [piece.position(update) for piece in pieces]
    moves = list(zip(pieces, positions, reached, strict=True))
    if update:
        moves.sort(key=lambda move: (move[0].clock.step_length, move[0].begin + move[1]))
    for piece, old, new in moves:
        value = piece.advance(value, old, new)
    return value, reached


def _moving(piece: Piece, height: float, position: int) -> Section:
    clock = {key: value for key, value in piece.clock._asdict().items() if value > 1}
    offset = piece.shape.get("offset", 0) + position
    return piece.curve(height) | clock | ({"offset": offset} if offset else {})
