"""The PyTorch backend."""

from optfactory.backends.declaration import Backend
from optfactory.backends.pytorch.optimizer import Optimizer, use_former_groups
from optfactory.backends.pytorch.targets import describe
from optfactory.backends.pytorch.trainers import PassiveScheduler
from optfactory.builder import PortableBuilders

__all__ = [
    "OPTIMIZER_FACTORY_DICT",
    "Optimizer",
    "PassiveScheduler",
    "backend",
    "use_former_groups",
]

backend = Backend(build=Optimizer, describe=describe, captures=True)
OPTIMIZER_FACTORY_DICT = PortableBuilders("pytorch")
