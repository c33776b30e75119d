"""Write the reference pages, the JSON Schema and `optfactory.optim`: `python docs/generate.py`.

It imports every backend, so it needs every framework. Installed plugins are left out.
"""

import json
import os
import runpy
from importlib import import_module, reload
from pathlib import Path

from optfactory import registry
from optfactory.cli import facts
from optfactory.recipe.model import POLICY_OPTIONS
from optfactory.recipe.parse import SECTIONS
from optfactory.recipe.schedules.declaration import CLOCK, RAMP
from optfactory.recipe.schema import recipe_schema
from optfactory.testing.twins.twin import twin_class

NOTICE = "<!-- Written by docs/generate.py. Change the declarations, then run it. -->"


def built_in(kind):
    return sorted(e.name for e in registry.entries(kind) if e.distribution == "optfactory")


def escaped(text):
    for character, entity in {"|": "&#124;", "<": "&lt;", "*": "&#42;"}.items():
        text = text.replace(character, entity)
    return text


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)


def coded(rows):
    return [[f"`{name}`", *rest] for name, *rest in rows]


def page(title, *blocks):
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def optimizers():
    blocks = []
    rules = map(facts.rule_facts, built_in("optimizers"))
    for about in (*rules, *map(facts.wrapper_facts, built_in("wrappers"))):
        rows = coded(facts.argument_rows(about))
        blocks += [
            f"## {about['name']}" + (" (wrapper)" if about["kind"] == "wrapper" else ""),
            escaped(about["summary"]),
            f"```text\n{about['formula']}\n```",
            rows and table(facts.ARGUMENT_HEADERS, rows),
            " ".join(facts.remarks(about)),
        ]
    return page(
        "Optimizer reference",
        "Every optimizer here runs on every backend, with the same defaults and formula. `w` is "
        "the weight, `g` its gradient, and `t` the parameter's update number from 1. "
        "`optfactory describe NAME` shows the same, for plugins too.",
        *blocks,
    )


def conventions():
    blocks = []
    for about in map(facts.rule_facts, built_in("optimizers")):
        if rows := facts.convention_rows(about):
            blocks += [f"## {about['name']}", table(facts.CONVENTION_HEADERS, coded(rows))]
    return page(
        "Where frameworks differ",
        "Each row shows how one framework's optimizer departs from the "
        "[default](reference.md). `convention=` selects that row on any backend. A pair that is "
        "not listed is refused.",
        *blocks,
    )


def schedules():
    blocks, shared = [], {}
    for about in map(facts.schedule_facts, built_in("schedules")):
        rows = facts.argument_rows(about)
        shared |= {row[0]: row for row in rows if row[0] in CLOCK | RAMP}
        own = [row for row in rows if row[0] not in CLOCK | RAMP]
        blocks += [f"## {about['name']}", escaped(about["summary"])]
        blocks.append(own and table(facts.ARGUMENT_HEADERS, coded(own)))
        if RAMP.keys() <= about["arguments"].keys():
            blocks.append("It also takes the [warm-up arguments](#warm-up-arguments).")
    return page(
        "Schedule reference",
        "A *length* is a number of updates, a number of epochs (`2 epochs`), or a share of the "
        "run (`10%`). `total_steps` defaults to the length of the run.",
        *blocks,
        "## Warm-up arguments",
        table(facts.ARGUMENT_HEADERS, coded(shared[name] for name in RAMP)),
        "## Arguments of every schedule",
        table(facts.ARGUMENT_HEADERS, coded(shared[name] for name in CLOCK)),
    )


def backends():
    names = built_in("backends")
    lacks = {name: registry.find("backends", name).lacks for name in names}
    # What is not written `setting: value` concerns one framework alone, so it gets no row.
    settings = {feature for lacking in lacks.values() for feature in lacking if ": " in feature}
    features = [*SECTIONS[1:], *POLICY_OPTIONS, *sorted(settings)]
    support = [
        [feature, *("no" if feature in lacks[name] else "yes" for name in names)]
        for feature in features
    ]
    reasons = {}
    for name, lacking in lacks.items():
        for feature, reason in lacking.items():
            reasons.setdefault((feature, reason), []).append(name)
    twins = [
        [name, ", ".join(twin.models), ", ".join(twin.dtypes)]
        for name, twin in zip(names, map(twin_class, names), strict=True)
    ]
    return page(
        "Backends and their features",
        "Every backend runs every portable optimizer, convention and schedule. Asking one for "
        "what it lacks is an error.",
        table(["Feature", *names], coded(support)),
        "## What each backend lacks",
        table(
            ["Feature", "Backends", "Reason"],
            coded([f, ", ".join(own), reason] for (f, reason), own in sorted(reasons.items())),
        ),
        "## Twin models",
        table(["Backend", "[Twins](twins.md)", "Precisions"], twins),
    )


def schema():
    return json.dumps(recipe_schema(plugins=False), indent=1) + "\n"


def beside(script):
    return runpy.run_path(str(Path(__file__).with_name(script)))


def classes():
    return beside("generate_optim.py")["module"](built_in("optimizers"))


def api():
    return page("API reference", *beside("generate_api.py")["blocks"]())


FILES = {
    "../optfactory/optim/__init__.py": classes,
    "api.md": api,
    "reference.md": optimizers,
    "reference-conventions.md": conventions,
    "reference-schedules.md": schedules,
    "reference-backends.md": backends,
    "recipe.schema.json": schema,
}

if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "jax")
    for name, text in FILES.items():
        (Path(__file__).parent / name).write_text(text(), encoding="utf-8")
        if text is classes:  # The API page shows the classes that were just written.
            reload(import_module("optfactory.optim"))
