"""What a type checker tells `build`'s targets apart by.

These name no framework: one that is not installed would be `Any`, and match every target.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias


class Untyped:
    """Matches only an object whose base class has no types, and which would match all the rest."""


class NumPyArray(Protocol):
    @property
    def __array_interface__(self) -> Any: ...


class JaxArray(Protocol):
    @property
    def addressable_shards(self) -> Any: ...
    @property
    def at(self) -> Any: ...


class FlaxModule(Protocol):
    def iter_modules(self) -> Any: ...


class ChainerTarget(Protocol):
    def cleargrads(self) -> Any: ...


class KerasTarget(Protocol):
    @property
    def trainable_variables(self) -> Any: ...


class TorchModule(Protocol):
    """A module claims to have every attribute, so this is tried first."""

    def named_buffers(self) -> Any: ...


class TorchTensor(Protocol):
    def requires_grad_(self) -> Any: ...


NumPyTarget: TypeAlias = Mapping[str, NumPyArray]
JaxTree: TypeAlias = "JaxArray | Mapping[Any, JaxTree] | Sequence[JaxTree]"
JaxTarget: TypeAlias = "JaxTree | FlaxModule"
# A list of dicts may be a JAX tree, so this is tried last.
TorchTarget: TypeAlias = (
    Mapping[str, TorchTensor]
    | Iterable[TorchTensor | tuple[str, TorchTensor] | Mapping[str, object]]
)
