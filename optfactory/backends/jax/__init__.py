"""The JAX backend: an Optax transformation."""

from optfactory.backends.declaration import Backend
from optfactory.backends.jax.arguments import translates
from optfactory.backends.jax.parameters import describe
from optfactory.backends.jax.state import State
from optfactory.backends.jax.transformation import LACKS, build, restore_checkpoint
from optfactory.builder import PortableBuilders

__all__ = ["OPTIMIZER_FACTORY_DICT", "State", "backend", "restore_checkpoint"]

backend = Backend(
    build=build, describe=describe, lacks=LACKS, binds_later=True, translates=translates
)
OPTIMIZER_FACTORY_DICT = PortableBuilders("jax")
