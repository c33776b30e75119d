"""The classes that `optimizer_class` makes. Each is put here, since tools find a class by path."""

import copyreg
import hashlib
from inspect import Parameter, Signature
from typing import Any, ClassVar

from optfactory import lookup
from optfactory.factory import Spec, build, find_native_builder, resolve
from optfactory.optim import signatures
from optfactory.optim.base import RuleOptimizer
from optfactory.recipe.model import Recipe
from optfactory.rules import Rule


class _PickledAsSpec(type):
    """Another process has not made the class, so its path would lead nowhere there."""


class SpecOptimizer(RuleOptimizer, metaclass=_PickledAsSpec):
    """The base of the classes that `optimizer_class` returns."""

    spec: ClassVar[str | Recipe]
    _rule: ClassVar[Rule | None]

    def __new__(cls, *args: Any, **settings: Any) -> Any:
        if cls._rule is not None:
            return super().__new__(cls)
        return _native(cls.spec, *args, **settings)

    def __init__(self, params: Any, *args: Any, **settings: Any) -> None:
        raise TypeError("Get a class from optimizer_class(spec).")


def _native(spec: Spec, /, params: Any, lr: Any = None, **settings: Any) -> Any:
    return build(spec, params, backend="pytorch", **settings, **{} if lr is None else {"lr": lr})


def class_of(spec: Spec) -> type[SpecOptimizer]:
    """As `optimizer_class`."""
    values: Any
    if isinstance(spec, str) and "." not in spec and (rule := lookup.find_rule(spec)):
        # A rule may have an option without a default, so no recipe can be made yet.
        name = spec = spec.strip() if ":" in spec else spec.strip().lower()
        values = {key: option.default for key, option in rule.options.items()}
    else:
        spec = resolve(spec)[0]
        name, values = spec.optimizer.name, spec.optimizer.options
        rule = spec.optimizer.declared and spec.optimizer.rule
        if rule is None:
            find_native_builder(name, "pytorch")  # A wrong name raises now.
    plain = spec if isinstance(spec, str) else spec.to_dict()
    name = f"{signatures.class_name(name)}_{hashlib.sha256(repr(plain).encode()).hexdigest()[:8]}"
    if name not in globals() or globals()[name]._rule is not rule:  # It may be registered again.
        fields = {"spec": spec, "_rule": rule, "__module__": __name__}
        fields |= _constructor(rule, values) if rule else {}
        globals()[name] = _PickledAsSpec(name, (SpecOptimizer,), fields)
    made: type[SpecOptimizer] = globals()[name]
    return made


def _constructor(rule: Rule, values: Any) -> dict[str, Any]:
    """An `__init__` that shows the rule's arguments, and its docstring."""
    own = signatures.parameters(rule, values)
    ordered = [x.name for x in own if x.kind is Parameter.POSITIONAL_OR_KEYWORD]

    def __init__(self: SpecOptimizer, params: Any, *args: Any, **settings: Any) -> None:
        if len(args) > len(ordered):
            raise TypeError(f"After params, the positional arguments are {', '.join(ordered)}.")
        self._start(self.spec, params, **dict(zip(ordered, args, strict=False)), **settings)

    first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    rest = Parameter("settings", Parameter.VAR_KEYWORD)
    __init__.__signature__ = Signature([*first, *own, rest])  # type: ignore[attr-defined]
    return {"__init__": __init__, "__doc__": signatures.docstring(rule, [x.name for x in own])}


def _reduced(cls: Any) -> Any:
    """A user's subclass pickles by its name, like any class."""
    return (class_of, (cls.spec,)) if "_rule" in vars(cls) else cls.__qualname__


copyreg.pickle(_PickledAsSpec, _reduced)
