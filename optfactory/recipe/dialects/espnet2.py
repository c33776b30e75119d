"""ESPnet 2: `optim`, `scheduler`, their `_conf` mappings, and the trainer's keys."""

import glob
from collections.abc import Mapping
from typing import Any

from optfactory.options import Option, spelled
from optfactory.recipe.dialects import Dialect, RunLength, common
from optfactory.recipe.dialects.common import Section, clip_by_norm, without_decay, words
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.espnet2_schedulers import PER_EPOCH, SCALING, SCHEDULERS
from optfactory.recipe.dialects.optimizers import FUSED_ADAM, TORCH, kind, optimizer_from
from optfactory.recipe.dialects.signatures import ESPNET2, HUGGINGFACE, marks_espnet1, names_classes
from optfactory.recipe.dialects.torch_schedulers import read_scheduler

_OPTIMIZERS = {name: TORCH[name] for name in TORCH.keys() - {"nadam", "adafactor"}}
_OPTIMIZERS |= {"sgd": kind("sgd", lr=0.1), "fusedadam": FUSED_ADAM}
_S4_KERNEL = r"\.kernel\.kernel\.(log_dt|A|B|P|inv_[Aw]_real|[Aw]_imag)$"
_NORMS = ["batch_norm", "group_norm", "instance_norm", "layer_norm"]


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if keys & ESPNET2:
        return True
    others = keys & {"opt", "optimizer", "learning_rate", *HUGGINGFACE}
    if others or marks_espnet1(data) or names_classes(data):
        return False
    named = words(data, "optim") in _OPTIMIZERS or words(data, "scheduler") in SCHEDULERS
    return named or not {"max_epoch", "accum_grad", "grad_clip"}.isdisjoint(data)


def _convert(config: Config, run: RunLength) -> Section:
    config.refuse_if_on("grad_noise", why="Gradient noise cannot be honoured.")
    config.refuse_if_on(
        "use_deepspeed", why="DeepSpeed builds the optimizer: load the file in deepspeed_config."
    )
    config.ignore("patience", why="early stopping is the training loop's")
    config.ignore("val_scheduler_criterion", why="give that metric to report_metric")
    suffixes = ["", *(n for n in "23456789" if f"optim{n}" in config or f"optim{n}_conf" in config)]
    adversarial = len(suffixes) > 1
    # Only the trainer of several optimizers takes a limit of 0 or less to mean no clipping.
    limit = config.number("grad_clip", 5.0, low=-float("inf") if adversarial else 0, above=True)
    order = config.number("grad_clip_type", 2.0, above=True, infinite=True)
    shared: Section = {"clip": clip_by_norm(limit, p=order), "nonfinite": "skip"}
    shared["accumulate"] = config.count("accum_grad", 1, low=1)
    if run.steps_per_epoch is None and config.is_on("num_iters_per_epoch"):
        updates, spare = divmod(config.count("num_iters_per_epoch"), shared["accumulate"])
        run = RunLength(run.total_steps, None if spare else updates)
    recipes = {f"optim{n}": _optimizer_and_schedules(config, n, run) | shared for n in suffixes}
    frozen = _frozen(config)
    if adversarial:
        config.ignore("exclude_weight_decay", why="tasks with several optimizers do not read it")
        if frozen:
            config.caution(
                "freeze_param",
                "These names start at the whole model. Where an optimizer gets only a part of "
                "it, freeze them with requires_grad.",
            )
        return {"optimizers": {key: one | {"groups": frozen} for key, one in recipes.items()}}
    recipe = recipes["optim"]
    return recipe | {"groups": [*_special_groups(config, recipe["optimizer"]), *frozen]}


def _optimizer_and_schedules(config: Config, suffix: str, run: RunLength) -> Section:
    chosen = config.pick(f"optim{suffix}", _OPTIMIZERS, "adadelta")
    optimizer = optimizer_from(config.section(f"optim{suffix}_conf"), chosen)
    key = f"scheduler{suffix}"
    if not config.is_on(key):
        config.value(key, None)
        config.ignore(f"{key}_conf", why="there is no scheduler")
        return {"optimizer": optimizer}
    reader = config.pick(key, SCHEDULERS)
    per_epoch = spelled(config.value(key)) in PER_EPOCH
    period = common.epoch_length(config, key, run) if per_epoch else 1
    schedules = read_scheduler(reader, config.section(f"{key}_conf"), optimizer, run, period)
    return {"optimizer": optimizer, "schedules": schedules}


def _special_groups(config: Config, optimizer: Section) -> list[Section]:
    if not config.flag("exclude_weight_decay") or config.flag("sharded_ddp"):
        config.ignore("exclude_weight_decay_conf", why="needs exclude_weight_decay, unsharded")
        return []
    options = config.section("exclude_weight_decay_conf")
    biases = [] if options.flag("bias_weight_decay") else [{"match": "*bias"}]
    norms = [] if options.flag("normalization_weight_decay") else _NORMS
    options.refuse_unread()
    spared: list[Section] = [*biases, {"kind": ["embedding", *norms, "no_decay_attribute"]}]
    return [*without_decay(optimizer, spared), *_s4_rate(config)]


def _s4_rate(config: Config) -> list[Section]:
    """An S4 layer's `lr` is the rate of its kernel, which it passes on in `param._optim`."""
    if config.peek("decoder") != "s4":
        return []
    listed = config.section("decoder_conf").section("layer")
    layers = [listed] if "_name_" in listed else [listed.section(str(key)) for key in listed.data]
    rates = {layer: layer.number("lr", None) for layer in layers if layer.peek("_name_") == "s4"}
    if not any(rates.values()):
        return []
    holder, rate = next(pair for pair in rates.items() if pair[1])
    scales = not config.is_on("scheduler") or spelled(config.value("scheduler")) in SCALING
    if len(set(rates.values())) > 1 or not scales:
        raise holder.refusal(
            "lr",
            "This can be honoured if all S4 layers share it, and any scheduler is one of "
            f"{', '.join(SCALING)}. Set it to null, and add a group to the converted recipe.",
        )
    return [{"regex": _S4_KERNEL, "lr": rate, "optional": True}]


def _frozen(config: Config) -> list[Section]:
    if isinstance(config.peek("freeze_param"), str) and config.is_on("freeze_param"):
        config.caution(
            "freeze_param",
            "ESPnet reads text here letter by letter, so it freezes nothing, here as there. To "
            "freeze this, write it as a list.",
        )
        return []
    names = [glob.escape(str(name)) for name in config.values("freeze_param", Option(""), [])]
    return [{"match": [name, f"{name}.*"], "frozen": True, "optional": True} for name in names]


espnet2 = Dialect(summary="ESPnet 2's training configs.", recognises=_recognises, convert=_convert)
