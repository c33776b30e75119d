"""A Keras optimizer's config: from `serialize`, from `get_config`, or in a saved model's."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from optfactory.options import REQUIRED, Count, Number
from optfactory.recipe.dialects import Dialect, RunLength
from optfactory.recipe.dialects.common import (
    STEPS,
    Section,
    factor,
    held,
    recipe_of,
    section_from,
    sequence,
)
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.optimizers import kind, optimizer_from
from optfactory.recipe.dialects.settings import setting_of

_NAMES = "sgd adam adamw adamax nadam rmsprop adagrad adadelta adafactor lion lamb muon"
_OPTIMIZERS = {name: kind(name, "keras") for name in _NAMES.split()}
# Keras's average weights all updates alike, and its decay passes z by.
_OPTIMIZERS["schedulefreeadamw"] = kind(
    "schedule_free_adamw", None, weight_lr_power=0.0, only={"weight_decay": 0}
)
_MODEL_KEYS = ("compile_config", "training_config")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_config")
_BARE_KEYS = {"clipnorm", "global_clipnorm", "use_ema", "beta_1"}
_ENVELOPE_KEYS = ("registered_name", "shared_object_id", "build_config")
_CLIPS = {"clipnorm": "tensor_norm", "global_clipnorm": "norm", "clipvalue": "value"}
_EXECUTION_KEYS = ("jit_compile", "is_legacy_optimizer", "loss_scale_factor", "relative_step")


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    holders = [data, *map(data.get, _MODEL_KEYS)]
    inner = [one.get(key) for one in holders if isinstance(one, Mapping) for key in _OPTIMIZER_KEYS]
    if {"class_name", "config"} <= keys or any("class_name" in keys_of(one) for one in inner):
        return True
    # Many tools have `epsilon` and `nesterov`. Keras 2 saves `decay` beside them.
    own = keys & _BARE_KEYS or ("decay" in keys and keys & {"epsilon", "nesterov"})
    return "name" in keys and bool(keys & {"learning_rate", "lr"} and own)


def _convert(config: Config, run: RunLength) -> Section:
    for key in (*_MODEL_KEYS, *_OPTIMIZER_KEYS):
        if isinstance(config.peek(key), Mapping):
            config = config.section(key)
    scaled = str(config.data.get("class_name")) == "LossScaleOptimizer"
    if scaled:
        config = config.section("config").section("inner_optimizer")
    if "class_name" in config:
        chosen, args = config.pick("class_name", _OPTIMIZERS), _arguments(config)
    else:
        chosen, args = _from_label(config), config
    _refuse_older_formulas(chosen["name"], args)
    args.ignore("name", why="only a label")
    args.ignore(*_EXECUTION_KEYS, why="does not change the update")
    args.refuse_if_on("exclude_layers", why="Give these layers AdamW in the recipe's groups.")
    accumulate = args.count("gradient_accumulation_steps", 1, low=1)
    rate, schedule = _rate(args, accumulate)
    sections = {"clip": _clip(args), "schedule": schedule, "wrap": _average(args, accumulate)}
    return recipe_of(optimizer_from(args, chosen, **rate), accumulate, scaled, **sections)


def _average(args: Config, accumulate: int) -> Section | None:
    if not args.flag("use_ema"):
        args.ignore("ema_momentum", "ema_overwrite_frequency", why="use_ema is off")
        return None
    args.caution("use_ema", "Keras's fit ends on the average. Save it inside of.eval_weights.")
    momentum = args.number("ema_momentum", 0.99, high=1, below=True)
    # Keras averages after each micro-batch, and all but the last still see the old weights.
    decay = momentum**accumulate
    return {
        "name": "ema",
        "decay": decay,
        "copy_first": True,
        "lag": (momentum - decay) / (1 - decay),
        "overwrite_every": args.count("ema_overwrite_frequency", None) or None,
    }


def _arguments(envelope: Config) -> Config:
    """Return a class's `config`. Other programs have `class_name` too, with other keys beside."""
    if "module" in envelope and not re.search("keras|tensorflow", str(envelope.value("module"))):
        raise envelope.refusal("module", "Only Keras's own classes can be honoured.")
    arguments = envelope.section("config")
    envelope.ignore("module", *_ENVELOPE_KEYS, why="only a label")
    for key in [key for key in envelope.unread() if key in envelope]:
        if "config" not in envelope or setting_of(key):
            envelope.leave_out(key, "Keras takes a class's arguments from config.")
    envelope.ignore(*filter(setting_of, envelope.unread()), why="adds nothing")
    return arguments


def _refuse_older_formulas(name: str, args: Config) -> None:
    """Only Keras 2's optimizers save `decay`, and only its oldest save the rate as `lr`."""
    if args.states("decay") and name in ("rmsprop", "adagrad", "nadam"):
        raise args.refusal(
            "decay",
            f"This key marks Keras 2's {name}, whose formula cannot be honoured. Remove it to "
            "train with Keras 3's.",
        )
    if args.states("decay") and "lr" in args and "clipnorm" in args:
        raise args.refusal(
            "clipnorm",
            "Early releases of Keras 2 clip all gradients together, and later ones each alone. "
            "Write global_clipnorm for the first, or rename lr to learning_rate for the second.",
        )


def _from_label(config: Config) -> Section:
    """`get_config` omits the class, but Keras names an optimizer after it: `rm_sprop_1`."""
    name = re.sub(r"_|\d+$", "", str(config.value("name")).lower())
    if name not in _OPTIMIZERS:
        raise config.refusal("name", "This names no known class. Use keras.optimizers.serialize.")
    return _OPTIMIZERS[name]


def _clip(args: Config) -> Section | None:
    keys = [key for key in _CLIPS if args.number(key, None)]
    if len(keys) > 1:
        raise args.refusal(keys[1], f"Keras takes only one of {', '.join(_CLIPS)}.")
    exact = {} if keys == ["clipvalue"] else {"eps": 0.0}
    return {_CLIPS[keys[0]]: args.number(keys[0]), **exact} if keys else None


def _rate(args: Config, accumulate: int) -> tuple[Section, Section | None]:
    """The base rate, where it is not a plain argument, and its schedule."""
    if not isinstance(args.peek("learning_rate"), Mapping):
        # Keras 2 divides the rate by 1 + decay * t.
        decay = args.number("decay", 0.0) if args.states("decay") else 0.0
        return {}, {"name": "inverse_time", "rate": decay} if decay else None
    envelope = args.section("learning_rate")
    reader, options = envelope.pick("class_name", _SCHEDULES), _arguments(envelope)
    lr, schedule = reader(options)
    options.ignore("name", why="only a label")
    options.refuse_unread()
    args.refuse_if_on("decay", why="A schedule and decay cannot both be honoured.")
    if accumulate > 1:
        # Keras's schedules count micro-batches, and an update is the last of its window.
        schedule = sequence(schedule) | {"stride": accumulate, "offset": accumulate - 1}
    return {"lr": lr}, schedule


def _periodic(name: str, options: Config, **rate: Any) -> tuple[float, Section]:
    length = "step_length" if options.flag("staircase") else "decay_steps"
    schedule = section_from(options, name, **rate, **{length: ("decay_steps", STEPS)})
    return options.number("initial_learning_rate"), schedule


def _piecewise(options: Config) -> tuple[float, Section]:
    ends, values = options.values("boundaries", Count(0)), options.values("values", Number(0.0))
    if len(values) != len(ends) + 1 or ends != sorted(set(ends)):
        raise options.refusal("boundaries", "Expected rising steps, one fewer than the values.")
    lengths = [end - start for start, end in pairwise([-1, *ends])]
    return max(values), sequence(*map(held, values, lengths), held(values[-1]))


def _polynomial(options: Config) -> tuple[float, Section]:
    options.refuse_if_on("cycle", why="A decay that starts again cannot be honoured.")
    span = {"total_steps": ("decay_steps", STEPS), "min_lr": ("end_learning_rate", Number(1e-4))}
    schedule = section_from(options, "polynomial", **span, power=Number(1.0, above=True))
    return options.number("initial_learning_rate"), schedule


def _cosine(options: Config) -> tuple[float, Section]:
    start, peak = options.number("initial_learning_rate"), options.number("warmup_target", None)
    lr, warmup = (start, 0) if peak is None else (peak, options.count("warmup_steps", 0))
    options.ignore("warmup_steps", why="warmup_target is not set")
    ramp = {"warmup_steps": warmup, "warmup_from": start} if warmup else {}
    total, floor = warmup + options.get("decay_steps", STEPS), lr * options.number("alpha", 0.0)
    return lr, {"name": "cosine", **ramp, "total_steps": total, "min_lr": floor}


def _cosine_restarts(options: Config) -> tuple[float, Section]:
    lr = options.number("initial_learning_rate")
    floor = {"decay_above_min": True, "min_lr": lr * options.number("alpha", 0.0)}
    return lr, section_from(options, "cosine_restarts", **_CYCLES, **floor)


_CYCLES = {
    "cycle_steps": ("first_decay_steps", STEPS),
    "cycle_growth": ("t_mul", Number(2.0, low=1)),
    "cycle_decay": ("m_mul", factor(1.0)),
}
_SCHEDULES: dict[str, Callable[[Config], tuple[float, Section]]] = {
    "exponentialdecay": partial(_periodic, "exponential", gamma=("decay_rate", factor())),
    "inversetimedecay": partial(_periodic, "inverse_time", rate=("decay_rate", Number(REQUIRED))),
    "piecewiseconstantdecay": _piecewise,
    "polynomialdecay": _polynomial,
    "cosinedecay": _cosine,
    "cosinedecayrestarts": _cosine_restarts,
}

keras = Dialect(summary="A Keras optimizer's config.", recognises=_recognises, convert=_convert)
