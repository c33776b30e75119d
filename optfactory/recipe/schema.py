"""The JSON Schema of recipe files, generated from the declared options and the registry."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from optfactory import registry
from optfactory.errors import OptFactoryWarning, PluginError
from optfactory.options import REQUIRED, Number, Option
from optfactory.recipe.entries import EFFECTS, SELECTORS
from optfactory.recipe.model import CLIP_KINDS, CLIP_OPTIONS, POLICY_OPTIONS
from optfactory.recipe.optimizer import CONVENTION_ALIASES
from optfactory.recipe.schedules.declaration import CLOCK, Length, Phases, Schedule
from optfactory.rules import Rule, Wrapper
from optfactory.rules.declaration import EXECUTION_HINTS

Schema: TypeAlias = dict[str, Any]


def recipe_schema(*, plugins: bool = True) -> Schema:
    """Return the schema. Without `plugins`, it names only what optfactory itself provides."""
    rules: dict[str, Rule] = _declared("optimizers", Rule, plugins)
    schedules: dict[str, Schedule] = _declared("schedules", Schedule, plugins)
    wrappers: dict[str, Wrapper] = _declared("wrappers", Wrapper, plugins)
    wrapper_name = {"anyOf": [*_any_case(wrappers), _text("[:@]")]}
    native = {e.name for e in registry.entries() if plugins and e.kind.startswith("builders.")}
    # Catalog entries, imports and `name@distribution` check their own arguments.
    optimizer_name = {"anyOf": [*_any_case([*rules, *sorted(native)]), _text("[.:@]")]}
    schedule_name = {"anyOf": _any_case(schedules)}
    bare_schedule = {"anyOf": _any_case(k for k, v in schedules.items() if not _required(v))}
    phase_keys = {
        "steps": Length(None, "Updates in this phase.", low=1),
        "start_value": Number(None, "The phase's own base value."),
    }
    several = {"type": "object", "minProperties": 1, "additionalProperties": _ref("recipe")}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "optfactory recipe",
        "if": {"type": "object", "required": ["optimizers"]},
        "then": _object({"$schema": {"type": "string"}, "optimizers": several}),
        "else": _ref("recipe"),
        "$defs": {
            "recipe": _recipe(rules.values()),
            "optimizer": _short_or_long(
                optimizer_name, _by_name("optimizer", optimizer_name, rules)
            ),
            "schedule": _short_or_long(
                bare_schedule, _ref("any_schedule") | {"unevaluatedProperties": False}
            ),
            "any_schedule": _by_name("schedule", schedule_name, schedules)
            | {"properties": {"name": schedule_name, **_properties(CLOCK)}},
            "phase": _ref("any_schedule")
            | {"properties": _properties(phase_keys), "unevaluatedProperties": False},
            "group": _group(rules.values()),
            "clip": _clip(),
            "wrapper": _short_or_long(wrapper_name, _by_name("wrapper", wrapper_name, wrappers)),
            **{f"wrapper.{name}": _wrapper(found) for name, found in wrappers.items()},
            **{f"optimizer.{name}": _optimizer(rule) for name, rule in rules.items()},
            **{f"schedule.{name}": _schedule(found) for name, found in schedules.items()},
        },
    }


def _declared(kind: str, expected: type, plugins: bool) -> dict[str, Any]:
    found = {}
    for entry in sorted(registry.entries(kind)):
        if plugins or entry.distribution == "optfactory":
            try:
                name = f"{entry.name}@{entry.distribution}"
                found[entry.name] = registry.find(kind, name, expected)
            except PluginError as error:
                warnings.warn(f"Left out of the schema: {error}", OptFactoryWarning, stacklevel=3)
    return found


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": pattern}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _any_case(names: Iterable[str]) -> list[Schema]:
    """The list is what editors complete from. Patterns have no flag for ignoring case."""
    words = "|".join(map(re.escape, names := list(names)))
    either = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", words)
    return [{"enum": names}, _text(f"^({either})$")]


def _short_or_long(short: Schema, long: Schema) -> Schema:
    return {"if": {"type": "object"}, "then": long, "else": short}


def _by_name(kind: str, name: Schema, known: Iterable[str]) -> Schema:
    cases = [
        {
            "if": {"properties": {"name": _any_case([one])[1]}, "required": ["name"]},
            "then": _ref(f"{kind}.{one}"),
        }
        for one in known
    ]
    return {"type": "object", "required": ["name"], "properties": {"name": name}, "allOf": cases}


def _properties(options: Mapping[str, Option]) -> Schema:
    properties = {}
    for name, option in options.items():
        own = option.schema() | ({"items": _ref("phase")} if isinstance(option, Phases) else {})
        has_default = option.default is not None and option.default is not REQUIRED
        default = {"default": option.default} if has_default else {}
        properties[name] = {"description": option.doc, **own, **default}
        properties |= dict.fromkeys(option.aliases, own)
    return properties


def _hyperparameters(rule: Rule) -> Schema:
    """The keys that the rule takes under any of its conventions."""
    properties = _properties(rule.options)
    for convention in rule.conventions:
        properties = _properties(rule.under(convention).options) | properties
    if rule.betas:
        betas = [rule.options[name].schema() for name in rule.betas]
        properties["betas"] = {"type": "array", "prefixItems": betas, "items": False, "minItems": 2}
    return dict(sorted(properties.items()))


def _conventions(names: list[str]) -> list[str]:
    return [*names, *(alias for alias, name in CONVENTION_ALIASES.items() if name in names)]


def _optimizer(rule: Rule) -> Schema:
    own = _hyperparameters(rule)
    head = {"name": True, "convention": {"enum": [*_conventions(list(rule.conventions)), None]}}
    needs_convention = {}
    keys = {c: {*rule.under(c).spellings, *rule.unsupported(c)} for c in rule.conventions}
    for convention in rule.conventions:
        for key, argument in rule.unsupported(convention).items():
            own.setdefault(key, {"description": argument.advice, "const": argument.default})
    for key in sorted(own.keys() - rule.spellings.keys() - {"betas"}):
        owners = _conventions([convention for convention in keys if key in keys[convention]])
        needs_convention[key] = {
            "required": ["convention"],
            "properties": {"convention": {"enum": owners}},
        }
    return {
        "description": rule.summary,
        **_object(head | own | dict.fromkeys(EXECUTION_HINTS, True)),
        "dependentSchemas": needs_convention,
    }


def _one_spelling(name: str, option: Option) -> list[Schema]:
    return [{"required": [key]} for key in (name, *option.aliases)]


def _required(schedule: Schedule) -> list[Schema]:
    return [
        {"oneOf": _one_spelling(name, option)}
        for name, option in schedule.options.items()
        if option.default is REQUIRED and name != "total_steps"  # Loading may supply that one.
    ]


def _schedule(schedule: Schedule) -> Schema:
    required = _required(schedule)
    own = {name: option for name, option in schedule.options.items() if name not in CLOCK}
    described = {"description": schedule.summary, "properties": _properties(own)}
    return described | ({"allOf": required} if required else {})


def _group(rules: Iterable[Rule]) -> Schema:
    """An entry may set what any optimizer takes: which ones it reaches depends on the model."""
    forms: dict[str, list[Schema]] = {}
    for rule in rules:
        for key, described in _hyperparameters(rule).items():
            form = {k: v for k, v in described.items() if k not in ("description", "default")}
            if form not in forms.setdefault(key, []):
                forms[key].append(form)
    hyperparameters = {key: {"anyOf": forms[key]} for key in sorted(forms)}
    own = _properties(SELECTORS | EFFECTS) | {"optimizer": _ref("optimizer")}
    own |= {name: _ref(f"recipe/properties/{name}") for name in ("schedule", "schedules")}
    return _object(hyperparameters | own) | {"dependentRequired": {"layers": ["layer_decay"]}}


def _wrapper(wrapper: Wrapper) -> Schema:
    return {
        "description": wrapper.summary,
        **_object({"name": True, **_properties(wrapper.options)}),
    }


def _clip() -> Schema:
    one_limit = [form for name in CLIP_KINDS for form in _one_spelling(name, CLIP_OPTIONS[name])]
    long = _object(_properties(CLIP_OPTIONS)) | {"oneOf": one_limit}
    return _short_or_long(CLIP_OPTIONS["norm"].schema(), long)


def _recipe(rules: Iterable[Rule]) -> Schema:
    numbers = {
        key
        for declared in rules
        for rule in (declared, *map(declared.under, declared.conventions))
        for key, name in rule.spellings.items()
        if name in rule.numbers
    }
    wrapper = _ref("wrapper")
    sections = {
        "$schema": {"type": "string"},
        "optimizer": _ref("optimizer"),
        "schedule": {"if": {"type": "null"}, "else": _ref("schedule")},
        "schedules": {
            "type": ["object", "null"],
            "propertyNames": {"enum": sorted(numbers)},
            "additionalProperties": _ref("schedule"),
        },
        "groups": {"type": ["array", "null"], "items": _ref("group")},
        "wrap": {"if": {"type": ["array", "null"]}, "then": {"items": wrapper}, "else": wrapper},
        "clip": _ref("clip"),
    }
    return _object(sections | _properties(POLICY_OPTIONS)) | {"required": ["optimizer"]}
