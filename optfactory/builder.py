"""Builder classes: one optimizer on one backend, from keywords or from a command line."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from optfactory import lookup, registry
from optfactory.backends.declaration import Backend
from optfactory.errors import ArgumentError, OptFactoryError, shown, unknown
from optfactory.factory import build, find_native_builder
from optfactory.interface import OptimizerFactoryInterface, add_flag, flag_values
from optfactory.options import Option, Switch
from optfactory.rules import Rule


def dynamic_import_optimizer(name: str, backend: str) -> type[OptimizerFactoryInterface]:
    """Return an optimizer's builder class, which adds its flags to a parser and builds from them.

    Args:
        name: A registered name, a catalog name or `module:Class`.
        backend: The framework's name.

    Raises:
        ArgumentError: The name or backend is unknown, or the backend lacks that optimizer.
        PluginError: The framework or plugin cannot be imported.

    Example:
        >>> import argparse
        >>> builder = of.dynamic_import_optimizer("adam", "pytorch")
        >>> args = builder.add_arguments(argparse.ArgumentParser()).parse_args(["--lr", "0.1"])
        >>> of.current_lr(builder.from_args(model.parameters(), args))
        0.1
    """
    backend = registry.backend_name(backend)
    if not isinstance(name, str):
        raise ArgumentError(f"Expected an optimizer's name, such as 'adam', got {shown(name)}.")
    rule = lookup.find_rule(name)
    if rule is None:
        return find_native_builder(name, backend)
    registry.find("backends", backend, Backend)
    return rule_builder(name, backend, rule)


class RuleBuilder(OptimizerFactoryInterface):
    """The builder that a portable rule gets on every backend."""

    name: ClassVar[str]
    backend: ClassVar[str]
    rule: ClassVar[Rule]

    @classmethod
    def build(cls, target: Any, **kwargs: Any) -> Any:
        return build(cls.name, target, backend=cls.backend, **kwargs)

    @classmethod
    def from_args(cls, target: Any, args: Namespace) -> Any:
        """Build from the options that `args` holds. Everything else in it is ignored."""
        # Short aliases, such as `alpha`, are left out: in a whole program's arguments they are
        # as likely to be the model's.
        aliases = {"learning_rate": ("lr",), "betas": cls.rule.betas}
        given = flag_values(args, [*cls.rule.options, *filter(aliases.get, aliases)])
        for alias, names in aliases.items():
            for name in names:
                if alias in given and given.get(name) == cls.rule.options[name].default:
                    del given[name]
        return cls.build(target, **given)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> ArgumentParser:
        """Add a flag for each option. A flag that the parser already has is left as it is."""
        for name, option in cls.rule.options.items():
            text = f"{option.doc} Default: {option.default}.".replace("%", "%%")
            settings = {"type": _converter(option), "default": option.default, "help": text}
            add_flag(parser, name, isinstance(option, Switch), **settings)
        return parser


def _converter(option: Option) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return option.check(text)
        except ArgumentError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


_rule_builders: dict[tuple[str, str, Rule], type[RuleBuilder]] = {}


def rule_builder(name: str, backend: str, rule: Rule) -> type[RuleBuilder]:
    """Return the builder class of a rule on a backend."""
    key = name if ":" in name else name.strip().lower(), backend, rule
    if key not in _rule_builders:
        fields = {"name": key[0], "backend": backend, "rule": rule, "__doc__": rule.summary}
        _rule_builders[key] = type(f"{key[0].title()}Factory", (RuleBuilder,), fields)
    return _rule_builders[key]


class PortableBuilders(Mapping[str, type[OptimizerFactoryInterface]]):
    """A backend's `OPTIMIZER_FACTORY_DICT`. It loads a rule only when that is asked for."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def __getitem__(self, name: str) -> type[OptimizerFactoryInterface]:
        if name not in self:
            raise _Missing(str(unknown("optimizer", name, self)))
        return rule_builder(name, self._backend, registry.find("optimizers", name, Rule))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(registry.claims("optimizers", name))

    def __iter__(self) -> Iterator[str]:
        return iter(registry.names("optimizers"))

    def __len__(self) -> int:
        return len(registry.names("optimizers"))


class _Missing(OptFactoryError, KeyError):
    """A mapping must raise `KeyError`, or its `get` breaks."""
