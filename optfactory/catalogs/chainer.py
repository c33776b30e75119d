"""`chainer.*`: the classes in `chainer.optimizers`."""

from typing import Any

from optfactory.catalogs.declaration import Catalog, Constructor, subclasses


def _load() -> dict[str, Constructor]:
    import chainer

    return subclasses(chainer.optimizers, chainer.Optimizer)


def _construct(make: Constructor, link: Any, keywords: dict[str, Any]) -> Any:
    optimizer = make(**keywords)
    return optimizer if link is None else optimizer.setup(link)


catalog = Catalog(backend="chainer", load=_load, construct=_construct)
