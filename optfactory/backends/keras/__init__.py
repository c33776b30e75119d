"""The Keras 3 backend. Import it before `load_model`, which needs its optimizer registered."""

from optfactory.backends.declaration import Backend
from optfactory.backends.keras import fitting, loss_scaling
from optfactory.backends.keras.arguments import translates
from optfactory.backends.keras.optimizer import RecipeOptimizer, build
from optfactory.backends.keras.parameters import describe
from optfactory.backends.keras.run import LACKS
from optfactory.builder import PortableBuilders

__all__ = ["OPTIMIZER_FACTORY_DICT", "RecipeOptimizer", "backend"]

fitting.install()
loss_scaling.install()
backend = Backend(
    build=build, describe=describe, lacks=LACKS, binds_later=True, translates=translates
)
OPTIMIZER_FACTORY_DICT = PortableBuilders("keras")
