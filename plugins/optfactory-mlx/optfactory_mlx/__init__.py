"""An optfactory backend for MLX."""

from optfactory.backends import Backend
from optfactory.builder import PortableBuilders
from optfactory_mlx.optimizer import Optimizer
from optfactory_mlx.parameters import describe
from optfactory_mlx.run import LACKS
from optfactory_mlx.schedules import translates

__all__ = ["OPTIMIZER_FACTORY_DICT", "Optimizer", "backend"]

backend = Backend(
    build=Optimizer,
    describe=describe,
    lacks=LACKS,
    interface=1,
    binds_later=True,
    translates=translates,
)
OPTIMIZER_FACTORY_DICT = PortableBuilders("mlx")
