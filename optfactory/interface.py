"""The base of builder classes, which build one optimizer from keywords or from a command line."""

from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from optfactory.errors import unknown


class OptimizerFactoryInterface:
    """Base of builder classes. A subclass defines `from_args` and, if it likes, `add_arguments`.

    Example:
        >>> class Builder(of.OptimizerFactoryInterface):
        ...     @staticmethod
        ...     def from_args(target, args):
        ...         return torch.optim.LBFGS(target, lr=args.lr)
        >>> Builder.build(model.parameters(), lr=0.5).defaults["lr"]
        0.5
    """

    @staticmethod
    def from_args(target: Any, args: Namespace) -> Any:
        """Build an optimizer for `target` from parsed arguments."""
        raise NotImplementedError

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> ArgumentParser:
        """Add the optimizer's options to a parser, and return the parser."""
        return parser

    @classmethod
    def build(cls, target: Any, **kwargs: Any) -> Any:
        """Build an optimizer for `target`. What is not given takes the parser's default."""
        parser = ArgumentParser(add_help=False)
        cls.add_arguments(parser)
        defaults = {action.dest: _default(action) for action in parser._actions} | parser._defaults
        read: set[str] = set()

        class Watched(Namespace):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        optimizer = cls.from_args(target, Watched(**(defaults | kwargs)))
        if "__dict__" not in read and (unread := kwargs.keys() - defaults.keys() - read):
            raise unknown(f"argument of {cls.__name__}", min(unread), defaults)
        return optimizer


def add_flag(parser: ArgumentParser, name: str, is_switch: bool, **settings: Any) -> None:
    """Add an option's flag, unless the parser has it. A switch may be given without a value."""
    bare: dict[str, Any] = {"nargs": "?", "const": True} if is_switch else {}
    with suppress(ArgumentError):
        parser.add_argument(f"--{name.replace('_', '-')}", **settings, **bare)


def flag_values(args: Any, names: Collection[str]) -> dict[str, Any]:
    """What parsed arguments, or a mapping of them, hold under these names, unless that is None."""
    held = args if isinstance(args, Mapping) else {key: getattr(args, key, None) for key in names}
    return {name: value for name in names if (value := held.get(name)) is not None}


def _default(action: Any) -> Any:
    """An option's default as parsing would give it: argparse converts one that is text."""
    convert = action.type if isinstance(action.default, str) else None
    return convert(action.default) if convert else action.default
