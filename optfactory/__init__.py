"""One optimizer spec, the same update on every framework."""

from importlib import import_module
from typing import TYPE_CHECKING

from optfactory.errors import OptFactoryError, OptFactoryWarning
from optfactory.registry import list_backends, list_optimizers, register

if TYPE_CHECKING:
    from optfactory import backends as backends
    from optfactory import optim as optim
    from optfactory.builder import dynamic_import_optimizer
    from optfactory.classes import optimizer_class
    from optfactory.control import (
        add_observer,
        current_lr,
        engine_report,
        eval_weights,
        flush,
        get_slot,
        grad_norm,
        observers,
        remove_observer,
        report_metric,
        set_slot,
        step_in_backward,
    )
    from optfactory.factory import build
    from optfactory.interface import OptimizerFactoryInterface
    from optfactory.observing import Observer
    from optfactory.recipe.loading import load_recipe, load_recipes
    from optfactory.recipe.model import Recipe
    from optfactory.state import load_state, save_state

__all__ = [
    "Observer",
    "OptFactoryError",
    "OptFactoryWarning",
    "OptimizerFactoryInterface",
    "Recipe",
    "add_observer",
    "build",
    "current_lr",
    "dynamic_import_optimizer",
    "engine_report",
    "eval_weights",
    "flush",
    "get_slot",
    "grad_norm",
    "list_backends",
    "list_optimizers",
    "load_recipe",
    "load_recipes",
    "load_state",
    "observers",
    "optimizer_class",
    "register",
    "remove_observer",
    "report_metric",
    "save_state",
    "set_slot",
    "step_in_backward",
]

# Searched on first use, so that `import optfactory` costs little more than reading entry points.
_MODULES = "observing interface recipe.loading factory builder control state classes".split()

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this finds.

    def __getattr__(name):
        if name in ("backends", "optim"):
            return import_module(f"optfactory.{name}")
        if name in __all__:
            for module in _MODULES:
                if found := getattr(import_module(f"optfactory.{module}"), name, None):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'optfactory' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
