"""Record what torchtune's scheduler does with `cases/torchtune.yaml`.

    pip install --no-deps torchtune==0.6.1
    PYTHONPATH=tests python tests/dialects/recorded/record_torchtune.py

Its recipes need a language model and a GPU, so the loop here only takes their order of steps.
"""

import sys
from importlib import import_module
from importlib.metadata import distribution
from types import ModuleType

import torch
from dialects.toy import STEPS_PER_EPOCH, UPDATES, Toy, Trace, cases, save_record

RELEASE = distribution("torchtune")
# The packages' own imports need torchao and torchvision.
for package in ("torchtune", "torchtune.training"):
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(RELEASE.locate_file(package.replace(".", "/")))]
sys.modules["torchtune.training.memory"] = ModuleType("memory")
sys.modules["torchtune.training.memory"].OptimizerInBackwardWrapper = type(None)


def instantiate(node, *args, **kwargs):
    module, _, name = node["_component_"].rpartition(".")
    own = {key: value for key, value in node.items() if key != "_component_"}
    return getattr(import_module(module), name)(*args, **own, **kwargs)


def run(config):
    model, window = Toy(), config["gradient_accumulation_steps"]
    optimizer = instantiate(config["optimizer"], model.parameters())
    total = config["epochs"] * STEPS_PER_EPOCH
    scheduler = instantiate(config["lr_scheduler"], optimizer, num_training_steps=total)
    trace = Trace(model).watch(optimizer)
    for update in range(UPDATES):
        for batch in range(update * window, (update + 1) * window):
            (model(batch) / window).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), float(config["clip_grad_norm"]))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return trace.to_dict()


if __name__ == "__main__":
    results = {name: run(config) for name, config in cases("torchtune").items()}
    save_record("torchtune", RELEASE.version, __file__, results)
