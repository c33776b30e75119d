"""Rehearse a rule without values: refuse one that breaks its contract, and learn its passes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from optfactory.core.bound_rule import BoundRule, ContractError
from optfactory.core.program import Program, Reduction, Tracer, first_sum, trace
from optfactory.core.symbols import Scope
from optfactory.errors import ArgumentError, EngineError
from optfactory.rules.ieee import ieee

_SHAPES = (4, 3), (3, 4), (4, 4), (3,), (), (4, 3, 2), (4, 3, 2, 2), (2**17, 2**10), (2**10, 2**17)


@dataclass(frozen=True, eq=False)
class Outline:
    """What an executor must know of a rule before it calls it.

    `reductions` are in the order of the rule's calls. A matrix rule has only its totals
    there. A rule that is `local` can run on any piece of a tensor, if it is given their results.
    `branches` and `calls_cond` are as in `Tracer`.
    """

    reductions: tuple[Reduction, ...]
    local: bool
    branches: bool = False
    calls_cond: bool = False

    @cached_property
    def totals(self) -> tuple[Reduction, ...]:
        return tuple(reduction for reduction in self.reductions if reduction.total)

    @cached_property
    def pointwise(self) -> bool:
        """Whether tensors may be joined, since the rule takes no sum over one of them."""
        return self.local and len(self.reductions) == len(self.totals)

    @cached_property
    def passes(self) -> int:
        """How many reading passes come before the update."""
        return max((reduction.level + 1 for reduction in self.reductions), default=0)


@cache
def outline(bound: BoundRule) -> Outline:
    """Raise `PluginError` if the rule breaks its contract, in the same words on every backend."""
    try:
        program = trace(bound, "float32")
    except EngineError:
        found = _on_whole_tensors(bound)
    else:
        _check_scopes(bound, program)
        found = Outline(tuple(program.reductions), _is_steady(bound, program))
    if bound.state_dtype != "float32" and not (found.local or bound.coded("float32")):
        raise ArgumentError(
            f"state_dtype={bound.state_dtype!r} is for slots with one value a weight, and "
            f"{bound.family} keeps none. Give its group state_dtype: float32."
        )
    if bound.lazy_rows and (found.reductions or bound.shared or not found.local):
        raise ArgumentError(
            f"lazy_rows is for elementwise rules, such as adam, and {bound.family} or a wrapper "
            "around it needs all of a tensor's values. Set it only on a group with an "
            "elementwise rule."
        )
    return found


def check_totals(bounds: Iterable[BoundRule]) -> None:
    """Raise unless the groups of each family take their totals in step."""
    levels: dict[str, list[int]] = {}
    for bound in bounds:
        own = [total.level for total in outline(bound).totals]
        if levels.setdefault(bound.family, own) != own:
            raise ContractError(
                f"Two groups of {bound.family} have switches under which it calls xp.total "
                "differently, so their sums cannot be added. Give them the same switches."
            )


def _check_scopes(bound: BoundRule, program: Program) -> None:
    for index, (name, spec) in enumerate(bound.slots("float32").items()):
        new = program.slots.get(index)
        if bound.rule.fusable and spec.scalar and new is not None and not new.scalar:
            raise ContractError(f"The scalar slot {name!r} was given an array.")
    for column, new in program.shared.items():
        if new.scope > Scope.MODEL:
            name = list(bound.shared)[column - 1 - len(bound.shared)]
            raise ContractError(
                f"The shared slot {name!r} depends on one tensor. Use xp.total for that."
            )


def _is_steady(bound: BoundRule, program: Program) -> bool:
    """Whether the rule takes the same reductions when `is_zero` lets it take short cuts."""
    if not program.reductions:
        return True
    short = Tracer(bound, "float32")
    try:
        short.run(number=ieee(0.0))
    except Exception:
        return False
    before, after = ([(r.total, r.p) for r in x.reductions] for x in (program, short))
    if before.count((True, None)) != after.count((True, None)):
        raise ContractError("The rule calls xp.total under is_zero. Call it whatever the numbers.")
    return before == after


def _on_whole_tensors(bound: BoundRule) -> Outline:
    """Shapes may steer such a rule, so each total gets a pass of its own."""
    totals: list[Reduction] = []
    counts: set[int] = set()
    branches = calls_cond = False
    for shape in _SHAPES:
        tracer, finished = Tracer(bound, "float32", shape), True
        try:
            _check_scopes(bound, tracer.run())
        except ContractError:
            raise
        except Exception:  # Any other fault is better told by real arrays.
            finished = False
        own = [reduction for reduction in tracer.reductions if reduction.total]
        counts |= {len(own)} if finished and own else set()
        totals, branches = max(totals, own, key=len), branches | tracer.branches
        calls_cond |= tracer.calls_cond
    if len(counts) > 1:
        raise ContractError("The rule calls xp.total more often for some shapes than for others.")
    in_turn = (r._replace(level=k, column=first_sum(bound) + k) for k, r in enumerate(totals))
    return Outline(tuple(in_turn), bound.rule.elementwise, branches, calls_cond)
