"""The `args.yaml` that timm's `train.py` writes, and reads with `--config`."""

from collections.abc import Mapping
from typing import Any

from optfactory import registry
from optfactory.options import Number, spelled
from optfactory.recipe.dialects import Dialect, RunLength, optimizers, signatures
from optfactory.recipe.dialects.common import Section, factor, recipe_of, without_decay, words
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.optimizers import TORCH, Table, kind, optimizer_from, pick_kind
from optfactory.recipe.dialects.timm_schedulers import read_schedule

_DECOUPLED: Section = {"decoupled_weight_decay": True}
_RMSPROP_TF = kind("rmsprop", "optax", eps=1e-10, initial_scale=1.0)
_KINDS: dict[str, Section] = {
    **{name: TORCH[name] for name in "adam adamw adamax adadelta nadam radam".split()},
    **{name: kind(name, "timm") for name in "adafactor adopt lars mars".split()},
    **{name: kind(name, None) for name in "adabelief adan lamb lion".split()},
    **{f"bnb{name}": one for name, one in optimizers.BITSANDBYTES.items() if name[0] != "p"},
    **dict.fromkeys(("sgd", "fusedsgd", "nesterov"), kind("sgd", nesterov=True)),
    **dict.fromkeys(("sgdw", "nesterovw"), kind("sgd", nesterov=True, **_DECOUPLED)),
    **dict.fromkeys(("fusedadamw", "adamwlegacy"), TORCH["adamw"]),
    "momentum": TORCH["sgd"],
    "fusedadam": TORCH["adam"],
    "nadamw": kind("nadam", "timm"),
    "radamw": kind("radam", **_DECOUPLED),
    "adagrad": kind("adagrad", eps=1e-8),
    "adanw": kind("adan", None, no_prox=True),
    "adoptw": kind("adopt", "timm", **_DECOUPLED),
    "rmsprop": kind("rmsprop", rho=0.9),
    "rmsproptf": _RMSPROP_TF,
    "rmsproptfw": _RMSPROP_TF | _DECOUPLED,
    "lambc": kind("lamb", "timm", trust_clip=True),
    "lambw": kind("lamb", "timm", decay_first=True),
    "lambcw": kind("lamb", "timm", trust_clip=True, decay_first=True),
    "larc": kind("lars", "timm", trust_clip=True),
    "nlars": kind("lars", "timm", nesterov=True),
    "nlarc": kind("lars", "timm", nesterov=True, trust_clip=True),
    "muon": kind("muon", "timm", only={"nesterov": False}, note="other rounding: see ns_dtype"),
}
_MASKABLE = "adafactor adamw adopt adoptw lamb lambw lion mars nadamw rmsproptf sgdw"
_CAUTIOUS = {f"c{name}": _KINDS[name] for name in _MASKABLE.split()}
_OPTIMIZERS: Table = {
    **_KINDS,
    **_CAUTIOUS,
    "cadafactor": kind("adafactor", "timm", beta1=0.9),
    **dict.fromkeys(("cadan", "cadanw"), "timm masks only a part of Adan's step"),
    "nmuon": "timm's gives its vectors NAdamW",
    **dict.fromkeys(("adamc", "sgdc", "lionc", "adoptc"), "its decay follows the rate squared"),
}
_OFF_IF_NULL = "clip_exp", "adjust_lr_fn", "max_grad_norm"
_UNDECAYED: list[Section] = [{"max_ndim": 1}, {"match": "*.bias"}, {"kind": "no_decay_method"}]


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if name := words(data, "opt"):
        hinted = keys & signatures.ESPNET1_BESIDE_OPT and "lr" not in keys
        is_espnet = name == "noam" or hinted or signatures.marks_espnet1(data)
        return bool(keys & signatures.TIMM) or not is_espnet
    own = words(data, "sched") or keys & {"lr_base", "cooldown_epochs"}
    return bool(own) and "optimizer" not in keys and not signatures.names_classes(data)


def _convert(config: Config, run: RunLength) -> Section:
    config.refuse_if_on("start_epoch", why="This skips some of the schedule. Load a saved state.")
    accumulate = config.count("grad_accum_steps", 1, low=1)
    name = str(config.value("opt", "sgd")).lower()
    word = name.removeprefix("lookahead_")
    masks = word in _CAUTIOUS or config.section("opt_kwargs").flag("caution")
    if masks and word not in (*_CAUTIOUS, *_MASKABLE.split(), "adamwlegacy"):
        raise config.refusal("opt_kwargs", f"caution is honoured for {_MASKABLE}.")
    optimizer = _optimizer(config, word, accumulate)
    scaled = config.flag("amp") and config.value("amp_dtype", "float16") == "float16"
    schedule = read_schedule(config, optimizer["lr"], run)
    groups = without_decay(optimizer, _UNDECAYED)
    recipe = recipe_of(optimizer, accumulate, scaled, groups=groups, clip=_clip(config))
    recipe |= {"schedule": schedule, "wrap": _wrappers(config, masks, word != name, optimizer)}
    recipe |= _as_timms_lamb(config, recipe) if optimizer["name"] == "lamb" else {}
    sees_stacks = not registry.find("optimizers", optimizer["name"]).fusable
    if sees_stacks or "adaptive" in (recipe["clip"] or ()):  # timm knows none.
        recipe["groups"].append({"match": "*", "stack": "none"})
    return recipe | {"groups": recipe["groups"] + _layer_decay(config, schedule)}


def _optimizer(config: Config, word: str, accumulate: int) -> Section:
    table = dict(_OPTIMIZERS)
    if word not in table and registry.claims("optimizers", word):
        table[word] = kind(word, None)
        config.caution("opt", f"This is the installed rule {word}, not checked against timm's.")
    chosen = pick_kind(config, "opt", table, "sgd", word)
    name, rule = chosen["name"], registry.find("optimizers", chosen["name"])
    values = {"lr": _lr(config, accumulate), "weight_decay": config.number("weight_decay", 2e-5)}
    if "momentum" in rule.options:
        values["momentum"] = config.number("momentum", 0.9)
    if "eps" in rule.options and "opt_eps" in config:
        values["eps"] = config.number("opt_eps")
    if (rule.betas or name in ("muon", "adafactor")) and "opt_betas" in config:
        betas = config.values("opt_betas", Number(0.0, high=1, below=True))
        if len(betas) != (len(rule.betas) or 2):
            raise config.refusal("opt_betas", f"Expected {len(rule.betas) or 2} numbers.")
        values |= {"beta1": betas[0]} if name == "adafactor" else {"betas": betas}
    config.ignore("momentum", "opt_eps", "opt_betas", why=f"not passed to {name}")
    extra = config.section("opt_kwargs")
    if nulls := [key for key in _OFF_IF_NULL if extra.states(key) and key not in extra]:
        raise extra.refusal(nulls[0], "Null switches this off in timm, which cannot be honoured.")
    optimizer = optimizer_from(extra, chosen, **values)
    return optimizer | ({"eps_root": optimizer["eps"]} if name == "adabelief" else {})


def _wrappers(config: Config, masks: bool, looks_ahead: bool, optimizer: Section) -> list[Section]:
    wrap: list[Section] = []
    if masks and optimizer.get("momentum") != 0:  # timm masks the momentum.
        wrap.append({"name": "cautious"})
    if looks_ahead:
        wrap.append({"name": "lookahead", "k": 6, "copy_first": True})
        config.caution("opt", "timm's train.py also syncs Lookahead after each epoch.")
    if config.flag("model_ema"):
        power = 2 / 3 if config.flag("model_ema_warmup") else None
        decay = config.number("model_ema_decay", 0.9998, high=1, below=True)
        wrap.append({"name": "ema", "decay": decay, "warmup_power": power, "copy_first": True})
        config.remark("model_ema", "evaluate in of.eval_weights; buffers are not averaged")
    config.ignore("model_ema_decay", "model_ema_warmup", why="model_ema is off")
    return wrap


def _layer_decay(config: Config, schedule: Section | None) -> list[Section]:
    if schedule is None or config.peek("layer_decay") in (None, 1):
        keys = "layer_decay", "layer_decay_min_scale", "layer_decay_no_opt_scale"
        config.ignore(*keys, why="needs a layer_decay below 1, and a scheduler to apply it")
        return []
    limits = "layer_decay_min_scale", "layer_decay_no_opt_scale"
    config.refuse_if_on(*limits, why="A limit on the layers' factors cannot be honoured.")
    return [{"layer_decay": config.get("layer_decay", factor()), "layers": "group_matcher"}]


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
    mode = config.pick("clip_mode", {"norm": "norm", "value": "value", "agc": "adaptive"}, "norm")
    if mode == "adaptive":
        config.caution("clip_mode", "timm spares the last two parameters. A recipe clips them too.")
    return {mode: limit}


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
