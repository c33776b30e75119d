"""Hand each part its gradients, through a plan that is kept while it holds."""

from collections.abc import Sequence
from itertools import compress, count
from operator import is_, is_not

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.library import Library, SparseGradient
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.plan import Placed, Plan, any_given
from optfactory.engines.in_place.planning import Engines
from optfactory.engines.in_place.roster import FlatGroups, Roster
from optfactory.engines.in_place.sparse import SparseRouter
from optfactory.engines.in_place.two_reals import RealViews, is_complex
from optfactory.errors import TargetError
from optfactory.rules import Array


def _bounds(settings: list[Settings]) -> list[BoundRule]:
    return [own.bound for own in settings]


class Dispatcher:
    """Each group's own bound rule is run, unless `bound` is given.

    With `wide_grads`, the gradients of 16-bit parameters are float32. `busy` lists the parts that
    have a gradient. The others are neither checked nor run.
    """

    is_sharded = False
    _views: RealViews | None = None
    """Made when a plan first refuses a complex parameter, so that real ones pay for no check."""

    def __init__(
        self,
        library: Library,
        engines: Engines,
        bound: BoundRule | None = None,
        wide_grads: bool = False,
    ) -> None:
        self._library, self._engines = library, engines
        self._bound, self._wide_grads = bound, wide_grads
        self.sparse = SparseRouter(library, engines, bound, wide_grads)
        self._roster: Roster | None = None
        self._settings: list[Settings] = []
        self._bounds: list[BoundRule] = []
        self._forget()

    def _forget(self) -> None:
        self._plan = Plan(self._library, self._engines, self._bound, self._wide_grads)
        self._key: list[tuple[BoundRule, int, int]] = []
        self.params: list[Array] = []
        self._states: list[dict[str, Array]] = []
        self.busy: list[Placed] = []

    @property
    def report(self) -> dict[str, tuple[str, str]]:
        """By name, the engine of each parameter that has state, and why."""
        return self._plan.report

    def bind(self, groups: Sequence[GroupTensors], in_graphs: bool) -> Sequence[GroupTensors]:
        """As `SparseRouter.bind_grads`. Groups on the last roster go straight to their parts."""
        if type(groups) is FlatGroups and groups.roster is self._roster:
            plan, grads = self._plan, groups.grads
            if groups.settings != self._settings and _bounds(groups.settings) == self._bounds:
                self._settings = groups.settings
            is_due = plan.steps_to_merge or (plan.dormant and plan.is_due(grads))
            try:
                if (
                    groups.settings == self._settings
                    and not is_due
                    and self._hand_out(grads, False)
                ):
                    return groups
            except SparseGradient:
                self.release()
        self._roster = None
        seen = self.sparse.bind_grads(self, groups, in_graphs)
        is_plain = not (self._views or self.is_sharded or self.sparse.expects_sparse)
        if type(groups) is FlatGroups and is_plain:
            self._roster, self._settings = groups.roster, groups.settings
            self._bounds = _bounds(groups.settings)
        return seen

    def bind_grads(self, groups: Sequence[GroupTensors]) -> None:
        """Check the parameters, state and gradients, and plan again what has changed."""
        if self._views:
            groups = self._views.show(groups)
        grads: list[Array | None] = []
        params: list[Array] = []
        states: list[dict[str, Array]] = []
        key = []
        for settings, _, own_params, own_grads, own_states, layouts, _, _ in groups:
            key.append((settings.bound, id(layouts), len(params)))
            grads += own_grads
            params += own_params
            states += own_states
        if not all(map(is_, states, self._states)):
            self._forget()  # Old state is freed before new is made.
        elif not all(map(is_, params, self.params)):
            for position in compress(count(), map(is_not, params, self.params)):
                self._plan.replace(position, params[position])
                self.params[position] = params[position]
        if key == self._key and len(params) == len(self.params):
            plan = self._plan
            is_due = (plan.dormant or plan.steps_to_merge) and plan.is_due(grads)
            if not is_due and self._hand_out(grads, False):
                return
        elif not self._has_only_grown(key, len(params)):
            self._forget()
        try:
            self._plan.revise(groups, grads, [start for _, _, start in key])
        except BaseException as error:
            self._forget()
            has_complex = any(is_complex(self._library, param) for param in params)
            if self._views or not (has_complex and isinstance(error, TargetError)):
                raise
            self._views = RealViews(self._library, self._wide_grads)
            Dispatcher.bind_grads(self, groups)
            return
        finally:
            if self._views:
                self._views.store()
        self._key, self.params, self._states = key, params, states
        self._layouts = [group.layouts for group in groups]  # Keeps their ids from reuse.
        self._hand_out(grads, True)

    def as_real(self, groups: Sequence[GroupTensors]) -> Sequence[GroupTensors]:
        """The groups that were last bound, as the parts see them."""
        return self._views.show(groups) if self._views else groups

    def _has_only_grown(self, key: list[tuple[BoundRule, int, int]], total: int) -> bool:
        """Whether each planned position is still in its group."""
        known = len(self._key)
        end = key[known][2] if len(key) > known else total
        return key[:known] == self._key and end >= len(self.params)

    def _hand_out(self, grads: list[Array | None], checked: bool) -> bool:
        """Give each part its gradients. False if one of the parts no longer holds."""
        busy = self.busy = []
        for entry in self._plan.parts:
            part, positions, _ = entry
            own = grads if len(positions) == len(grads) else [grads[i] for i in positions]
            if own[0] is not None or any_given(own):
                if not (checked or part.is_current()):
                    self.release()
                    return False
                busy.append(entry)
                part.bind_grads(own)
        return True

    def release(self) -> None:
        """Let go of the gradients, so that the framework can free them."""
        for part, _, _ in self.busy:
            part.held = ()

    def over_ranks(self, shares: Array, largest: bool = False) -> Array:
        """By position, the sum or the `largest` of every rank's share. Sharding overrides this."""
        return shares

    def mark_written(self) -> None:
        """Tell the framework of an update that it has not seen. Sharding overrides this."""
