"""MMEngine's `optim_wrapper` and `param_scheduler`, from a loaded config or a dumped file."""

import math
import re
from collections.abc import Mapping
from typing import Any

from optfactory.recipe.dialects import Config, Dialect, RunLength
from optfactory_dialects.chain import Section
from optfactory_dialects.mmengine_groups import read_groups
from optfactory_dialects.mmengine_schedulers import class_name, read_schedules, sections

_TORCH = "sgd adam adamw adamax nadam radam rmsprop adagrad adadelta asgd rprop".split()
_OPTIMIZERS: dict[str, Section] = {
    **{name: {"name": name, "convention": "torch"} for name in _TORCH},
    "lion": {"name": "lion"},
    "lamb": {"name": "lamb"},
    "torchadafactor": {"name": "adafactor", "convention": "torch"},
    "adafactor": {"name": "adafactor", "convention": "transformers"},
    **{
        f"{paged}{name}8bit": {"name": name, "state_dtype": "int8"}
        for name in ("adamw", "lion")
        for paged in ("", "paged")
    },
}
# What a gradient that is not finite does in each.
_WRAPPERS = {"optimwrapper": "allow", "ampoptimwrapper": "skip"}
_HOOKS = {
    r"\w*emahook": "It averages the weights. Keep it, or add the wrapper ema to the recipe.",
    r"simsiamhook": "It holds the predictor's rate still, which the recipe leaves out.",
}
_RUNNER = "optim_wrapper param_scheduler auto_scale_lr train_cfg default_hooks custom_hooks".split()


def _recognises(data: Mapping[Any, Any]) -> bool:
    return "optim_wrapper" in data


def _is_the_runners(key: Any) -> bool:
    return str(key).lower().replace("-", "_") in _RUNNER


def _convert(config: Config, run: RunLength) -> Section:
    for key in filter(config.is_on, ("lr_config", "momentum_config", "optimizer_config")):
        config.caution(key, "This key is MMCV's. MMEngine does not read it, so it has no effect.")
    # A config is a Python module, so its variables, such as `optimizer`, are among its keys.
    config.data = {key: config.data[key] for key in config.data if _is_the_runners(key)}
    wrapper = config.section("optim_wrapper")
    _check(config, wrapper)
    optimizer = _optimizer(wrapper.section("optimizer"))
    state_dtype = optimizer.pop("state_dtype", "float32")
    nonfinite = _WRAPPERS[class_name(wrapper, "type", _WRAPPERS, "OptimWrapper")]
    groups = read_groups(wrapper.section("paramwise_cfg"), optimizer)
    accumulate = wrapper.count("accumulative_counts", 1, low=1)
    clip = wrapper.section("clip_grad")
    if "error_if_nonfinite" in clip and clip.flag("error_if_nonfinite"):
        nonfinite = "raise"
    recipe = {
        "optimizer": optimizer,
        "schedules": read_schedules(config, optimizer, groups, accumulate, run),
        "groups": groups,
        "clip": _clip(clip),
        "accumulate": accumulate,
        "nonfinite": nonfinite,
        "state_dtype": state_dtype,
    }
    wrapper.ignore("loss_scale", "dtype", "use_fsdp", why="mixed precision is the loop's")
    wrapper.ignore("_scope_", "_delete_")
    wrapper.refuse_unread()
    config.section("train_cfg").ignore("max_epochs", "max_iters", why="no scheduler needs it")
    return _as_lamb(wrapper, recipe) if optimizer["name"] == "lamb" else recipe


def _as_lamb(wrapper: Config, recipe: Section) -> Section:
    """MMPreTrain's LAMB clips the norm to 1 itself, and is plain Adam where there is no decay."""
    lamb, clip = recipe["optimizer"], recipe["clip"] or {"norm": math.inf, "p": 2}
    if clip.get("p") != 2:
        raise wrapper.refusal("clip_grad", "Lamb clips by norm too, and a recipe clips only once.")
    if "weight_decay" not in lamb:
        raise wrapper.refusal("optimizer", "State Lamb's weight_decay.")
    if others := recipe["schedules"].keys() - {"lr", lamb["weight_decay"] and "weight_decay"}:
        raise wrapper.refusal("optimizer", f"This Lamb cannot follow a schedule of {min(others)}.")
    again = {key: value for key, value in lamb.items() if key != "lr"}
    adam = {"name": "adam", "eps": 1e-6} | {k: lamb[k] for k in ("betas", "eps") if k in lamb}
    for entry in recipe["groups"]:
        if "weight_decay" in entry:
            entry["optimizer"] = again if entry["weight_decay"] else adam
    if not lamb["weight_decay"]:
        recipe["optimizer"] = adam | {"lr": lamb.get("lr", 1e-3)}
    return recipe | {"clip": clip if clip["norm"] <= 1 else {"norm": 1.0, "eps": 0.0}}


def _check(config: Config, wrapper: Config) -> None:
    if "optimizer" not in wrapper:
        raise wrapper.refusal(
            "optimizer", "This is missing. If there are several, load each one's own section."
        )
    constructor = str(wrapper.value("constructor", "DefaultOptimWrapperConstructor"))
    if "DefaultOptimWrapperConstructor" not in re.findall(r"\w+", constructor):
        raise wrapper.refusal(
            "constructor",
            f"{constructor} groups the parameters with code of its own. Write a recipe, whose "
            "groups have layer_decay.",
        )
    config.section("auto_scale_lr").refuse_if_on(
        "enable",
        why="The rate then depends on the number of processes. Switch this off, and multiply lr by "
        "your whole batch size over base_batch_size.",
    )
    hooks = config.section("default_hooks")
    if hooks.states("param_scheduler"):
        class_name(hooks.section("param_scheduler"), "type", ["paramschedulerhook"])
    for hook in sections(config, "custom_hooks"):
        for pattern, why in _HOOKS.items():
            if re.search(rf"\b{pattern}\b", str(hook.peek("type")).lower()):
                hook.caution("type", why)


def _optimizer(given: Config) -> Section:
    if str(given.peek("type")).endswith("LARS"):
        raise given.refusal("type", "MMPreTrain's LARS has another formula than optfactory's.")
    name = class_name(given, "type", _OPTIMIZERS)
    if "state_dtype" in _OPTIMIZERS[name]:
        given.refuse_if_on("amsgrad", why="bitsandbytes does not apply this.")
        given.remark("type", "the same method with other rounding: the state is int8")
    given.ignore("foreach", "fused", why="only chooses an implementation")
    given.ignore("_scope_", "_delete_")
    numbers = {key: given.number(key) for key in ("lr", "weight_decay") if key in given}
    others = {key: given.value(key) for key in list(given.unread())}
    return others | numbers | _OPTIMIZERS[name]


def _clip(clip: Config) -> Section | None:
    if not clip.data:
        return None
    if clip.pick("type", {"norm": False, "value": True}, "norm"):
        section = {"value": clip.number("clip_value", above=True, infinite=True)}
    else:
        limit = clip.number("max_norm", above=True, infinite=True)
        section = {"norm": limit, "p": clip.number("norm_type", 2.0, above=True, infinite=True)}
    clip.ignore("foreach", why="only chooses an implementation")
    clip.ignore("_delete_")
    clip.refuse_unread()
    return None if math.inf in (section.get("norm"), section.get("value")) else section


mmengine = Dialect(
    summary="MMEngine's optim_wrapper and param_scheduler.",
    recognises=_recognises,
    convert=_convert,
    outranks=("huggingface", "deepspeed", "timm", "espnet1", "espnet2"),
    interface=1,
)
