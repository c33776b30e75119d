"""The Chainer backend. Importing it also makes `import chainer` work on current NumPy."""

from optfactory.backends.chainer.compat import import_chainer
from optfactory.backends.declaration import DENSE_ONLY, Backend
from optfactory.builder import PortableBuilders

import_chainer()

from optfactory.backends.chainer.optimizer import Optimizer  # noqa: E402
from optfactory.backends.chainer.targets import describe  # noqa: E402

__all__ = ["OPTIMIZER_FACTORY_DICT", "Optimizer", "backend"]

backend = Backend(
    build=Optimizer, describe=describe, binds_later=True, lacks={"lazy_rows": DENSE_ONLY}
)
OPTIMIZER_FACTORY_DICT = PortableBuilders("chainer")
