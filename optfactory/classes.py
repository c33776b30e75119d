"""`optimizer_class`, in a module that imports without PyTorch."""

from typing import TYPE_CHECKING

from optfactory import registry
from optfactory.factory import Spec

if TYPE_CHECKING:
    from optfactory.optim.made import SpecOptimizer


def optimizer_class(spec: Spec) -> "type[SpecOptimizer]":
    """Return a PyTorch optimizer class, for a tool that asks for a class.

    `cls(params, **settings)` gives what `build(spec, params, **settings)` does. Equal specs give
    one class. It can be subclassed, and it pickles as its spec.

    Args:
        spec: An optimizer's name, a recipe mapping or a `Recipe`. For a native optimizer, such as
            `torch.LBFGS`, calling the class gives an instance of the library's own.

    Raises:
        ArgumentError: The name or recipe is wrong.
        PluginError: PyTorch or a plugin is missing.

    Example:
        >>> Clipped = of.optimizer_class({"optimizer": "lion", "clip": 1.0})
        >>> Clipped(model.parameters(), lr=3e-5).param_groups[0]["lr"]
        3e-05
    """
    registry.find("backends", "pytorch")
    from optfactory.optim.made import class_of

    return class_of(spec)
