"""A step's groups as flat lists, so that a step on the last one's parameters builds little."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.part import GroupTensors
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array


class Roster:
    """The parameters and states of all groups in turn, and each group's `names`.

    It never changes. A run keeps one for as long as it holds, so an executor that has seen it need
    not compare its items again.
    """

    def __init__(
        self,
        names: Iterable[Sequence[str]],
        params: list[Array],
        states: list[dict[str, Array]],
        layouts: Mapping[str, ParameterInfo],
    ) -> None:
        self.names, self.params, self.states, self.layouts = list(names), params, states, layouts
        self.slices = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, self.names))])]


class FlatGroups(Sequence[GroupTensors]):
    """A roster with each group's `settings`, and `grads` in the order of its parameters."""

    __slots__ = ("_groups", "grads", "roster", "settings")

    def __init__(self, roster: Roster, settings: list[Settings], grads: list[Array | None]) -> None:
        self.roster, self.settings, self.grads = roster, settings, grads
        self._groups: list[GroupTensors] | None = None

    def listed(self) -> list[GroupTensors]:
        if self._groups is None:
            roster, grads = self.roster, self.grads
            params, states, layouts = roster.params, roster.states, roster.layouts
            self._groups = [
                GroupTensors(settings, names, params[own], grads[own], states[own], layouts)
                for settings, names, own in zip(
                    self.settings, roster.names, roster.slices, strict=True
                )
            ]
        return self._groups

    def __getitem__(self, index: Any) -> Any:
        return self.listed()[index]

    def __iter__(self) -> Iterator[GroupTensors]:
        return iter(self.listed())

    def __len__(self) -> int:
        return len(self.settings)


def settings_of(groups: Sequence[GroupTensors]) -> list[Settings]:
    return groups.settings if type(groups) is FlatGroups else [group.settings for group in groups]


def states_of(groups: Sequence[GroupTensors]) -> list[dict[str, Array]]:
    if type(groups) is FlatGroups:
        return groups.roster.states
    return [state for group in groups for state in group.states]
