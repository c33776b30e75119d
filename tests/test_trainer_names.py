"""Trainers are found on the call stack by name, so a renamed method would go unnoticed."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

from optfactory.backends import pytorch
from optfactory.backends.pytorch.trainers import LIGHTNING

SOURCE = "".join(path.read_text() for path in Path(pytorch.__file__).parent.glob("*.py"))
CALLS = re.findall(r'\bcaller\(f?("[^"]+"|\w+), "(\w+)"\)', SOURCE)


def modules(expression):
    if not expression.startswith('"'):
        expression = re.search(rf'^{expression} = (".+")', SOURCE, re.MULTILINE)[1]
    return sorted({expression.strip('"').format(package=package) for package in LIGHTNING})


def test_every_call_is_seen():
    assert len(CALLS) == len(re.findall(r"(?<!def )\bcaller\(", SOURCE)) > 0


@pytest.mark.parametrize(("expression", "method"), sorted(set(CALLS)))
def test_the_method_is_defined_in_that_module(expression, method):
    for module in map(import_module, modules(expression)):
        classes = [x for x in vars(module).values() if inspect.isclass(x)]
        assert any(x.__module__ == module.__name__ and method in vars(x) for x in classes)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("accelerate.optimizer", "self._accelerate_step_called"),
        ("lightning.pytorch.tuner.lr_finder", "(LRScheduler)"),
        ("lightning.pytorch.callbacks.lr_monitor", "class LearningRateMonitor"),
        ("torch.distributed.checkpoint.state_dict_loader", ".state_dict()"),
        ("optax.schedules._inject", "def inject_hyperparams"),
        ("torch.optim.lr_scheduler", "_opt_called"),
        ("torch.optim.lr_scheduler", "_wrapped_by_lr_sched"),
    ],
)
def test_the_other_marks_exist(module, name):
    assert name in inspect.getsource(import_module(module))
