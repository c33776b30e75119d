"""Read and write one slot of one parameter. A backend's `Slots` knows where it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from optfactory.core.bound_rule import ACCUMULATION, BoundRule
from optfactory.core.slots import COUNTS, SlotSpec, started_name
from optfactory.errors import ArgumentError, shown, unknown
from optfactory.rules import Array


class Owner(NamedTuple):
    """A parameter, with the shape of each slot that it has. A complex one's are of two reals."""

    name: str
    bound: BoundRule
    dtype: str
    shapes: Mapping[str, tuple[int, ...]]
    is_complex: bool = False


class Slots(ABC):
    """Serves one call. `find` chooses the parameter that `read` and `write` then work on."""

    accumulates: bool
    progress: Mapping[str, Any]
    """Its keys include those of the shared slots."""

    @abstractmethod
    def find(self, param: Any) -> Owner: ...

    @abstractmethod
    def read(self, key: str) -> Any:
        """A copy of the slot's values."""

    @abstractmethod
    def read_weights(self) -> Array:
        """A copy of the parameter in the working dtype, for a slot that is to start as that."""

    @abstractmethod
    def write(self, values: Mapping[str, Any]) -> Any:
        """Set these slots, each to an array of its shape or a number. Return any new state."""

    @abstractmethod
    def read_shared(self, key: str) -> Any: ...

    @abstractmethod
    def write_shared(self, values: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def as_complex(self, array: Array) -> Array:
        """What `read` gave for a complex parameter, in that parameter's shape."""

    @abstractmethod
    def as_real(self, value: Any) -> Array:
        """The reverse, of an array or a number."""

    def is_zero(self, number: Any) -> bool:
        return not number

    def get(self, param: Any, slot: str) -> Any:
        owner, key, spec = self._resolve(param, slot)
        if owner is None or spec.scope == "model":
            return self.read_shared(key)
        unstarted = spec.weights and self.is_zero(self.read(started_name(key)))
        value = self.read_weights() if unstarted else self.read(key)
        return self.as_complex(value) if owner.is_complex and not spec.scalar else value

    def set(self, param: Any, slot: str, value: Any) -> Any:
        owner, key, spec = self._resolve(param, slot)
        if owner and owner.is_complex and not spec.scalar:
            _check_value(slot, value, owner.shapes[key][:-1], True)
            value = self.as_real(value)
        else:
            _check_value(slot, value, owner.shapes.get(key, ()) if owner else ())
        if owner is None or spec.scope == "model":
            starts = started_name(key) in self.progress
            return self.write_shared({key: value} | ({started_name(key): 1.0} if starts else {}))
        return self.write({key: value} | ({started_name(key): 1.0} if spec.weights else {}))

    def _resolve(self, param: Any, slot: str) -> tuple[Owner | None, str, SlotSpec]:
        if not isinstance(slot, str):
            raise ArgumentError(f"Expected a slot's name, got {shown(slot)}.")
        if param is None:
            keys = [key for key in self.progress if key.partition(":")[2] == slot]
            if len(keys) != 1:
                who = "Several of the rules share" if keys else "No rule here shares"
                raise ArgumentError(f"{who} a slot {slot!r} among parameters. Name a parameter.")
            return None, keys[0], SlotSpec("model")
        owner = self.find(param)
        specs = owner.bound.slots(owner.dtype) | owner.bound.shared
        specs |= ACCUMULATION.slots(owner.dtype) if self.accumulates else {}
        known = [k for k, x in specs.items() if ":" not in k and (x.scalar or k in owner.shapes)]
        if slot not in known:
            raise ArgumentError(f"{owner.name!r} has no slot {slot!r}. It has {', '.join(known)}.")
        return (
            owner,
            owner.bound.shared_key(slot) if slot in owner.bound.shared else slot,
            specs[slot],
        )


def no_such_parameter(param: Any, names: Any) -> Exception:
    if isinstance(param, str):
        if param not in names:
            return unknown("parameter", param, names)
        return ArgumentError(f"{param!r} is frozen, so it has no slots.")
    return ArgumentError(
        f"This {type(param).__name__} is not a parameter that the optimizer trains. Pass one, or "
        "its name."
    )


def _check_value(slot: str, value: Any, shape: tuple[int, ...], is_complex: bool = False) -> None:
    is_number, found = isinstance(value, int | float), tuple(getattr(value, "shape", ()))
    kind = str(getattr(value, "dtype", ""))
    fits_complex = is_complex and (isinstance(value, complex) or "complex" in kind)
    if not (is_number or fits_complex or "float" in kind or "int" in kind):
        real = "" if is_complex else ", both real"
        raise ArgumentError(f"{slot!r} takes an array or a number{real}, not {shown(value)}.")
    if found not in ((), shape):
        raise ArgumentError(f"{slot!r} has shape {shape}, and the value has {found}.")
    if slot in COUNTS and is_number and not (value >= 0 and float(value).is_integer()):
        raise ArgumentError(f"{slot!r} is a count, and cannot be {value}.")
