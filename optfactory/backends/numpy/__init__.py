"""The NumPy backend: a dict of named arrays, updated in place."""

from optfactory.backends.declaration import Backend
from optfactory.backends.numpy.optimizer import Optimizer, describe
from optfactory.builder import PortableBuilders

__all__ = ["OPTIMIZER_FACTORY_DICT", "Optimizer", "backend"]

backend = Backend(build=Optimizer, describe=describe)
OPTIMIZER_FACTORY_DICT = PortableBuilders("numpy")
