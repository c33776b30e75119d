"""The catalog declaration, and the builder that each of a catalog's entries gets."""

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, TypeAlias

from optfactory import registry
from optfactory.catalogs.arguments import Arguments, keyword_defaults
from optfactory.errors import ArgumentError, OptFactoryError, PluginError, unknown
from optfactory.interface import OptimizerFactoryInterface, add_flag, flag_values
from optfactory.options import REQUIRED

Constructor: TypeAlias = Callable[..., Any]
_PLAIN = float | int | str | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Catalog:
    """A library's own optimizers. They run on one `backend`, and are not portable.

    `load()` imports the library, and returns its constructors by name. `construct(constructor,
    target, keywords)` makes the optimizer. `arguments(constructor)` returns the keywords that it
    takes, with their defaults. `synonyms` maps optfactory's names to the library's, beyond the
    usual spellings. `refused` maps each entry that cannot be built to the reason.
    """

    plugin_kind: ClassVar[str] = "catalogs"

    backend: str
    load: Callable[[], Mapping[str, Constructor]]
    construct: Callable[[Constructor, Any, dict[str, Any]], Any]
    arguments: Callable[[Constructor], Mapping[str, Any]] = keyword_defaults
    synonyms: Mapping[str, str] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    interface: int = 1

    @cached_property
    def _constructors(self) -> Mapping[str, Constructor]:
        registry.find("backends", registry.backend_name(self.backend))
        try:
            return self.load()
        except Exception as error:
            raise PluginError(
                f"Cannot load the library of a catalog for {self.backend}: "
                f"{type(error).__name__}: {error}"
            ) from error

    @cached_property
    def _builders(self) -> dict[str, type["CatalogBuilder"]]:
        return {}

    def names(self) -> list[str]:
        """Return the entries' names, refused ones included. This imports the library."""
        return sorted(self._constructors, key=str.lower)

    def builder(self, entry: str, backend: str) -> type["CatalogBuilder"]:
        """Return the builder class of an entry, which may be written in any letter case."""
        home = registry.backend_name(self.backend)
        if registry.backend_name(backend) != home:
            raise ArgumentError(
                f"This catalog's {entry!r} is native to {home}, and not portable to {backend}. "
                f"The portable optimizers are: {', '.join(registry.list_optimizers())}."
            )
        by_lowered = {name.lower(): name for name in self._constructors}
        name = entry if entry in self._constructors else by_lowered.get(entry.lower())
        if name is None:
            # `torch.optim.Adam` and `optax.ademamix` are right but for the module.
            last = entry.lower().rpartition(".")[2]
            alike = [name for key, name in by_lowered.items() if key.rpartition(".")[2] == last]
            if alike:
                raise ArgumentError(f"Unknown catalog entry {entry!r}. Did you mean {alike[0]!r}?")
            raise unknown("catalog entry", entry, self._constructors)
        if name in self.refused:
            raise ArgumentError(f"{name} cannot be built from a catalog. {self.refused[name]}")
        if name not in self._builders:
            arguments = Arguments(name, self.arguments(self._constructors[name]), self.synonyms)
            fields = {
                "catalog": self,
                "name": name,
                "native": staticmethod(self._constructors[name]),
                "arguments": arguments,
                "__doc__": f"The library's own {name}: native to {home}, and not portable.",
            }
            self._builders[name] = type(f"{name}Factory", (CatalogBuilder,), fields)
        return self._builders[name]


def subclasses(module: Any, base: type) -> dict[str, Constructor]:
    """The public classes in a module that derive from `base`, by name."""
    return {
        name: found
        for name, found in inspect.getmembers(module, inspect.isclass)
        if issubclass(found, base) and found is not base and not name.startswith("_")
    }


class CatalogBuilder(OptimizerFactoryInterface):
    """The builder of one catalog entry. `native` is the library's constructor."""

    catalog: ClassVar[Catalog]
    name: ClassVar[str]
    native: ClassVar[Constructor]
    arguments: ClassVar[Arguments]

    @classmethod
    def build(cls, target: Any, **kwargs: Any) -> Any:
        keywords = cls.arguments.translate(kwargs)
        target = list(target) if isinstance(target, Iterator) else target
        if registry.backend_name(cls.catalog.backend) == "pytorch":
            translated = partial(cls.arguments.translate_group, keywords=keywords)
            listed = isinstance(target, list | tuple)
            target = list(map(translated, target)) if listed else translated(target)
        try:
            return cls.catalog.construct(cls.native, target, keywords)
        except OptFactoryError:
            raise
        except Exception as error:
            kind = PluginError if isinstance(error, ImportError) else ArgumentError
            raise kind(f"Cannot build {cls.name}: {type(error).__name__}: {error}") from error

    @classmethod
    def _flags(cls) -> dict[str, Any]:
        """The arguments that a command line can give. A whole program has its own `name`."""
        return {
            name: None if default is REQUIRED else default
            for name, default in cls.arguments.defaults.items()
            if name != "name" and (default is REQUIRED or isinstance(default, _PLAIN))
        }

    @classmethod
    def from_args(cls, target: Any, args: Namespace) -> Any:
        """Build from the options that `args` holds. Everything else in it is ignored."""
        flags = cls._flags()
        flags |= {"learning_rate": None} if "lr" in flags else {}
        flags |= {"betas": None} if "beta2" in flags else {}
        given = flag_values(args, flags)
        return cls.build(target, **{k: v for k, v in given.items() if v != flags[k]})

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> ArgumentParser:
        """Add a flag for each plain argument. A flag that the parser has is left as it is."""
        for name, default in cls._flags().items():
            kind = float if name == "lr" or isinstance(default, float) else str
            add_flag(parser, name, isinstance(default, bool), type=kind, default=default)
        return parser
