"""Where Chainer keeps each parameter's state and overrides: its `UpdateRule`."""

import warnings
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np

from optfactory.backends.chainer.native_state import VELOCITY, native_names
from optfactory.core.slots import COMPENSATION, slot_names
from optfactory.engines.in_place.compact_state import as_floats
from optfactory.engines.in_place.compensation import unpack_remainder
from optfactory.errors import OptFactoryWarning, StateError
from optfactory.recipe.optimizer import OptimizerSpec

_CODE = f"{COMPENSATION}_code"
"""A snapshot's name for it. Under the slot's own name, int16 is a remainder of release 0.1.0."""


class Hyperparameter(chainer.optimizer.Hyperparameter):  # type: ignore[misc]
    """One parameter's overrides, under any spelling. The rest is read from its group."""

    def __init__(self, spec: OptimizerSpec, inherited: dict[str, Any]) -> None:
        self.__dict__.update(_spec=spec, _inherited=inherited, overrides={})

    def __getattr__(self, spelling: str) -> Any:
        name = None if spelling.startswith("_") else self._spec.rule.spellings.get(spelling)
        if name is None:
            raise AttributeError(spelling)
        return self.overrides.get(name, self._inherited[name])

    def __setattr__(self, spelling: str, value: Any) -> None:
        self.overrides.update(self._spec.normalise({spelling: value}))

    def __delattr__(self, spelling: str) -> None:
        del self.overrides[self._spec.rule.spellings[spelling]]

    @property
    def parent(self) -> None:
        return None

    def get_dict(self) -> dict[str, Any]:
        native = self._spec.rule.native_names.get("chainer", {})
        return {native.get(k, k): v for k, v in (self._inherited | self.overrides).items()}


class UpdateRule(chainer.UpdateRule):  # type: ignore[misc]
    """The optimizer updates all its rules together. `update` serves `Parameter.update` alone."""

    is_elementwise = True

    def __init__(self, run: Any, name: str, hyperparam: Hyperparameter) -> None:
        super().__init__()
        self._state: dict[str, Any] = {}
        self.run, self.name, self.hyperparam = run, name, hyperparam
        self._has_codes = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _has_codes=True)
        if "_has_codes" not in state:
            unpack_remainder(self._state)

    @property
    def t(self) -> int:
        return int(self._state.get("step", 0))

    @t.setter
    def t(self, count: int) -> None:
        if count or (getattr(self, "_state", None) or {}).get("step"):
            self._state["step"] = np.array(float(count))

    def update(self, param: Any) -> None:
        if self.enabled:
            self.run.update_alone(self, param)

    def serialize(self, serializer: Callable[[str, Any], Any]) -> None:
        if isinstance(serializer, chainer.Deserializer):
            self._state = self.read(serializer)
        else:
            self.write(serializer, None)

    def write(self, serializer: Callable[[str, Any], Any], weights: Any) -> None:
        """Save the state. If Chainer has this formula, its own optimizer can load that too."""
        spec, state = self.hyperparam._spec, self._state
        own = {key: array for key, array in state.items() if key != "step"}
        names, native = self._names_to_write(), {}
        for key, name in names.items():
            if key in state:
                values = as_floats(self.run.library, self.name, weights, state, key)
                native[name] = -values if key == VELOCITY else values
            else:  # Chainer asks for the state of a lazy or frozen parameter too.
                native[name] = None if weights is None else np.zeros(weights.shape, weights.dtype)
        # One copy is enough, where `read` gets the same bits back from it.
        is_exact = all(own[key].dtype.kind == "f" for key in names.keys() & own.keys())
        if self.t and is_exact and spec.convention == "chainer":
            own = {key: array for key, array in own.items() if key not in names}
        if COMPENSATION in own and own[COMPENSATION].dtype.kind == "i":
            own[_CODE] = own.pop(COMPENSATION)
        for key, value in {"t": self.t, **native, **own}.items():
            serializer(key, value)

    def _names_to_write(self) -> dict[str, str]:
        spec, values = self.hyperparam._spec, self._values()
        # PyTorch's SGD is CorrectedMomentumSGD.
        if spec.convention != "chainer" and (spec.name, spec.convention) != ("sgd", "torch"):
            return {}
        return {
            key: name
            for key, name in native_names(spec.rule, values.get("centered", False)).items()
            if key in self._state or not (when := spec.rule.state[key].when) or values[when]
        }

    def _values(self) -> dict[str, Any]:
        own = self.hyperparam
        return {**own._spec.rule.constants, **own._inherited, **own.overrides}

    def read(self, serializer: Callable[[str, Any], Any]) -> dict[str, Any]:
        """Return the state in a snapshot, of optfactory or of Chainer's matching optimizer."""

        def stored(key: str) -> Any:
            try:
                value = serializer(key, None)
            except KeyError:
                return None
            return None if value is None or np.asarray(value).dtype == object else np.array(value)

        rule = self.run.recipe.rule_of(self.hyperparam._spec)
        keys = {*slot_names(rule), *self._state}
        state = {key: value for key in keys if (value := stored(key)) is not None}
        unpack_remainder(state)
        if (code := stored(_CODE)) is not None:
            state[COMPENSATION] = code
        count = serializer("t", 0)
        native = count and not state.keys() & self.hyperparam._spec.rule.state.keys()
        if native:
            state |= self._read_native(stored, count)
        if not state and self.run.is_lazy(self):  # Chainer counts its updates all the same.
            return {}
        values = {**rule.constants, **self._values()}
        for key, slot in rule.state.items() if count else ():
            # Which slots a shape calls for is checked later. Chainer's own rules have none such.
            needed = native and values[slot.when] if slot.when else native or not slot.shape
            if needed and key not in state and not (slot.optional or slot.shared):
                raise StateError(
                    f"The snapshot has no {key!r} for {self.name!r}: it is another optimizer's."
                )
        return state | {"step": np.array(float(count))} if count or state else {}

    def _read_native(self, stored: Callable[[str], Any], count: int) -> dict[str, Any]:
        names = native_names(self.hyperparam._spec.rule, centered=stored("n") is not None)
        state = {key: value for key, name in names.items() if (value := stored(name)) is not None}
        velocity = state.pop(VELOCITY, None)
        # Beside an `m`, `v` is Adam's second moment.
        if velocity is not None and stored("m") is None:
            state[VELOCITY] = -velocity / self._rate_in_velocity(count)
        return state

    def _rate_in_velocity(self, count: int) -> float:
        """The factor that Chainer's velocity holds, and the rule's momentum buffer does not."""
        spec, recipe = self.hyperparam._spec, self.run.recipe
        if spec.rule.constants.get("lr_in_momentum") or spec.convention == "torch":
            return 1.0
        warnings.warn(
            "The snapshot is read as MomentumSGD's, which CorrectedMomentumSGD's looks just like. "
            "To say which it is, build with convention='chainer' or, for the latter, 'torch'.",
            OptFactoryWarning,
            stacklevel=2,
        )
        rate = self.hyperparam.lr
        if "lr" in recipe.schedules and (now := self.run.current_lr(None)):
            rate *= recipe.lr_at(int(count) - 1) / now
        return float(rate or 1.0)
