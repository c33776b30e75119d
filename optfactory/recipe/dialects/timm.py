"""The `args.yaml` that timm's `train.py` writes, and reads with `--config`."""

from collections.abc import Mapping
from typing import Any

from optfactory.options import Choice, Number, spelled
from optfactory.recipe.dialects.common import Section, optimizer_from, without_decay, words
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.declaration import Dialect
from optfactory.recipe.dialects.signatures import (
    ESPNET1_BESIDE_OPT,
    TIMM,
    marks_espnet1,
    names_classes,
)
from optfactory.recipe.dialects.timm_schedulers import read_schedule
from optfactory.recipe.schedules.spec import RunLength

_OPTIMIZERS: dict[str, Section] = {
    **{name: {"name": name} for name in "adam adamw adamax adadelta nadam radam".split()},
    "sgd": {"name": "sgd", "nesterov": True},
    "fusedsgd": {"name": "sgd", "nesterov": True},
    "nesterov": {"name": "sgd", "nesterov": True},
    "momentum": {"name": "sgd"},
    "sgdw": {"name": "sgd", "nesterov": True, "decoupled_weight_decay": True},
    "fusedadam": {"name": "adam"},
    "fusedadamw": {"name": "adamw"},
    "adamwlegacy": {"name": "adamw"},
    "radamw": {"name": "radam", "decoupled_weight_decay": True},
    "adagrad": {"name": "adagrad", "eps": 1e-8},
    "rmsprop": {"name": "rmsprop", "rho": 0.9},
    "rmsproptf": {"name": "rmsprop", "convention": "optax", "eps": 1e-10, "initial_scale": 1.0},
    "lion": {"name": "lion", "convention": None},
    "lamb": {"name": "lamb", "convention": None},
}
_WITHOUT_BETAS = ("sgd", "rmsprop", "adagrad", "adadelta")
_UNDECAYED: list[Section] = [{"max_ndim": 1}, {"match": "*.bias"}, {"kind": "no_decay_method"}]


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if name := words(data, "opt"):
        hinted = keys & ESPNET1_BESIDE_OPT and "lr" not in keys
        return bool(keys & TIMM) or not (name == "noam" or hinted or marks_espnet1(data))
    own = words(data, "sched") or keys & {"lr_base", "cooldown_epochs"}
    return bool(own) and "optimizer" not in keys and not names_classes(data)


def _convert(config: Config, run: RunLength) -> Section:
    if config.number("layer_decay", None) not in (None, 1):
        raise config.refusal(
            "layer_decay",
            "timm asks the model for its layers. Set this to null, and add a group with "
            "layer_decay and layers to the converted recipe.",
        )
    config.refuse_if_on(
        "start_epoch",
        why="This skips a part of the schedule. Resume from a saved state.",
    )
    config.ignore("model_ema", "model_ema_decay", why="the average is a separate model")
    accumulate = config.count("grad_accum_steps", 1, low=1)
    optimizer = _optimizer(config, accumulate)
    scaled = config.flag("amp") and config.value("amp_dtype", "float16") == "float16"
    recipe = {
        "optimizer": optimizer,
        "schedule": read_schedule(config, optimizer["lr"], run),
        "groups": without_decay(optimizer, _UNDECAYED),
        "clip": _clip(config),
        "accumulate": accumulate,
        "nonfinite": "skip" if scaled else "allow",
    }
    return recipe | _as_timms_lamb(config, recipe) if optimizer["name"] == "lamb" else recipe


def _optimizer(config: Config, accumulate: int) -> Section:
    kind = dict(config.pick("opt", _OPTIMIZERS, "sgd"))
    name = kind["name"]
    values = {"lr": _lr(config, accumulate), "weight_decay": config.number("weight_decay", 2e-5)}
    if name in ("sgd", "rmsprop"):
        values["momentum"] = config.number("momentum", 0.9)
    if name not in ("sgd", "lion") and "opt_eps" in config:
        values["eps"] = config.number("opt_eps")
    if name not in _WITHOUT_BETAS and "opt_betas" in config:
        betas = config.values("opt_betas", Number(0.0, high=1, below=True))
        if len(betas) != 2:
            raise config.refusal("opt_betas", "Expected two numbers.")
        values["beta1"], values["beta2"] = betas
    config.ignore("momentum", "opt_eps", "opt_betas", why=f"not passed to {name}")
    return optimizer_from(config.section("opt_kwargs"), **kind, stated=values)


def _lr(config: Config, accumulate: int) -> float:
    if lr := config.number("lr", None):
        config.ignore("lr_base", "lr_base_size", "lr_base_scale", why="lr is given")
        return float(lr)
    if "world_size" not in config:
        raise config.refusal(
            "lr",
            "timm scales lr_base by the batch size on all devices, and the file does not say how "
            "many there are. Write lr, or pass the override world_size=N.",
        )
    batch = config.count("batch_size", 128) * config.count("world_size", low=1) * accumulate
    adaptive = any(word in spelled(config.value("opt", "sgd")) for word in ("ada", "lamb"))
    powers = {"": 0.5 if adaptive else 1.0, "sqrt": 0.5, "linear": 1.0}
    ratio = batch / config.count("lr_base_size", 256, low=1)
    return float(config.number("lr_base", 0.1) * ratio ** config.pick("lr_base_scale", powers, ""))


def _clip(config: Config) -> Section | None:
    limit = config.number("clip_grad", None, above=True)
    if limit is None:
        config.ignore("clip_mode", why="clip_grad is not set")
        return None
    return {config.get("clip_mode", Choice("norm", choices=("norm", "value"))): limit}


def _as_timms_lamb(config: Config, recipe: Section) -> Section:
    """timm's LAMB clips the norm to 1 itself, and is plain Adam where there is no decay."""
    lamb, clip = recipe["optimizer"], recipe["clip"] or {"norm": float("inf")}
    if "norm" not in clip:
        raise config.refusal("clip_mode", "LAMB clips by norm too, and a recipe clips only once.")
    adam = {"name": "adam", **{key: lamb[key] for key in ("beta1", "beta2", "eps")}}
    return {
        "optimizer": lamb if lamb["weight_decay"] else adam | {"lr": lamb["lr"]},
        "groups": [entry | {"optimizer": adam} for entry in recipe["groups"]],
        "clip": clip if clip["norm"] <= 1 else {"norm": 1.0, "eps": 0.0},
    }


timm = Dialect(
    summary="The args.yaml of timm's train.py.", recognises=_recognises, convert=_convert
)
