import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from optfactory import registry


@pytest.fixture(autouse=True, scope="module")
def forget_registrations():
    """What one file registers must not show in another's listings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", dict(registry._registered))
        yield


@pytest.fixture(scope="session")
def timm():
    """timm's optimizers and schedulers, without the models, which need torchvision."""
    package = module_from_spec(find_spec("timm"))
    models = SimpleNamespace(group_parameters=None)
    # Leaving the patch unloads what was imported inside it, and Triton cannot be loaded twice.
    import_module("torch._dynamo")
    with patch.dict(sys.modules, {"timm": package, "timm.models": models}):
        import_module("timm.optim")
        import_module("timm.scheduler")
    return package
