"""Hold a rule to its word that it is elementwise.

Engines pack, shard and transpose the tensors of such a rule, so whatever it asked of a whole tensor
would be answered for something else.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from optfactory.errors import PluginError
from optfactory.rules import Array, Namespace, Rule

_OPERATORS = "add sub mul truediv pow and or"
_WHOLE_ATTRIBUTES = (
    "T all any dim dot flatten max mean min ndim norm numel ravel reshape shape size std sum "
    "transpose var view"
).split()


class WholeTensorError(PluginError):
    """A rule uses a whole tensor, and its declaration says that it does not."""


def _refuse(rule: Rule, what: str) -> NoReturn:
    cure = "set elementwise=False" if rule.elementwise else "not set norms_only"
    if rule.elementwise and rule.norms_only and what != "xp.norm":
        cure += ", and not norms_only"
    raise WholeTensorError(f"The rule uses {what}, which needs a whole tensor, so it must {cure}.")


class Restricted(Namespace):
    """An engine's `xp`, less what an elementwise or `norms_only` rule may not call."""

    def __init__(self, xp: Namespace, rule: Rule) -> None:
        vars(self).update(vars(xp))
        self._rule = rule

    def norm(self, x: Array) -> Array:
        return _refuse(self._rule, "xp.norm") if self._rule.elementwise else super().norm(x)

    def mean(self, *arguments: Any, **keywords: Any) -> Array:
        _refuse(self._rule, "xp.mean")

    def reshape(self, *arguments: Any, **keywords: Any) -> Array:
        _refuse(self._rule, "xp.reshape")

    def permute_dims(self, *arguments: Any, **keywords: Any) -> Array:
        _refuse(self._rule, "xp.permute_dims")


class _Probe:
    """Stands for every tensor. Real ones cannot be made to refuse `@` or `.shape`."""

    dtype = "float32"

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def same(self, *operands: Any) -> "_Probe":
        return self

    def __matmul__(self, other: Any) -> NoReturn:
        _refuse(self._rule, "@")

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse(self._rule, "an index")

    def __bool__(self) -> NoReturn:
        raise TypeError("A probe has no value.")

    def __getattr__(self, name: str) -> NoReturn:
        # A `norms_only` rule that reads these is given single tensors, on the array engine.
        if self._rule.elementwise and name in _WHOLE_ATTRIBUTES:
            _refuse(self._rule, f".{name}")
        raise AttributeError(name)


for _name in (*_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(_Probe, f"__{_name}__", _Probe.same)
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    setattr(_Probe, f"__{_name}__", _Probe.same)


def rehearse(rule: Rule, run: Callable[[Namespace, Array], object]) -> None:
    """Call `run(xp, tensor)` without values, so that a refusal comes before any update."""
    probe = _Probe(rule)
    try:
        run(Namespace(SimpleNamespace(**dict.fromkeys(vars(Namespace), probe.same))), probe)
    except WholeTensorError:
        raise
    except Exception:  # Any other fault is better told by real arrays.
        return
