"""`optfactory explain`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from optfactory.cli import arguments
from optfactory.cli.output import (
    note,
    print_json,
    print_records,
    print_table,
    say,
    spread,
    yaml_text,
)
from optfactory.errors import ArgumentError, at

if TYPE_CHECKING:
    from optfactory.recipe.model import Recipe
    from optfactory.recipe.schedules.spec import ScheduleSpec

_NAMES_SHOWN = 6
_PLOTTED_POINTS = 2000


def explain(
    source: arguments.RecipeSource,
    overrides: arguments.Overrides = None,
    total_steps: arguments.TotalSteps = None,
    steps_per_epoch: arguments.StepsPerEpoch = None,
    chosen: Annotated[
        list[str] | None,
        typer.Option("--at", metavar="STEPS", help="Updates to show, from 0, such as 0,100,999."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Show its groups and state size. module:function or file.py:function, which is "
            "run; a .safetensors file; or a twin, such as mlp."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="The weights' type, for the state size.")] = "float32",
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the schedules: .png, .svg or .pdf.")
    ] = None,
    name: arguments.RecipeName = None,
    dialect: arguments.DialectName = None,
    allow_imports: arguments.AllowImports = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Show a recipe's defaults, rates and groups."""
    recipes = arguments.read_recipes(
        source,
        overrides,
        name,
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
        dialect=dialect,
        allow_imports=allow_imports,
    )
    steps = _parse_steps(chosen or [])
    reports = {}
    for key, recipe in recipes.items():
        shown = steps or _telling_steps(recipe, total_steps)
        reports[key] = {"recipe": recipe.to_dict(), "rates": _rates(recipe, shown)}
        if model is not None:
            reports[key]["model"] = _model_facts(recipes, model, dtype)
    if plot is not None:
        _plot(recipes, total_steps, steps, plot)
    if as_json:
        return print_json({"optimizers": reports} if len(reports) > 1 else reports[key])
    for position, (key, report) in enumerate(reports.items()):
        if len(reports) > 1:
            say(f"\n# {key}" if position else f"# {key}")
        _show(report)


def _parse_steps(lists: Iterable[str]) -> list[int]:
    from optfactory.options import Count

    with at("--at"):
        return [Count(0).check(word) for text in lists for word in text.replace(",", " ").split()]


def _update_at(spec: "ScheduleSpec", step: int) -> int:
    """The first update at which a schedule's own clock has reached this step."""
    o = spec.values()
    return max(0, int(math.ceil((step - o.offset) / o.stride) * o.step_length))


def _landmarks(spec: "ScheduleSpec") -> list[int]:
    """The updates at which the schedule's lengths run out."""
    from optfactory.recipe.schedules.declaration import CLOCK, Length, Lengths, Phases

    steps: list[int] = []
    start = 0
    for key, option in spec.schedule.options.items():
        value = spec.options[key]
        if isinstance(option, Length | Lengths) and value and key not in CLOCK:
            steps += value if isinstance(value, tuple) else [value]
        for phase in value if isinstance(option, Phases) else ():
            steps += [start + step for step in _landmarks(phase.schedule)]
            steps.append(start := start + (phase.steps or 0))
    return [_update_at(spec, step) for step in steps]


def _last_step(recipe: "Recipe", total_steps: int | None) -> int:
    """The run's end, or else far enough to see what an open-ended schedule does."""
    ends = [
        max(_landmarks(spec), default=0) * (1 if "total_steps" in spec.options else 4)
        for spec, *_ in recipe.all_schedules.values()
    ]
    return total_steps or max(ends, default=0) or 1000


def _telling_steps(recipe: "Recipe", total_steps: int | None) -> list[int]:
    if not recipe.all_schedules:
        return [0]
    last = _last_step(recipe, total_steps)
    landmarks = [step for spec, *_ in recipe.all_schedules.values() for step in _landmarks(spec)]
    return sorted({*spread(last, 5), *[step for step in landmarks if step < last][:10]})


def _rates(recipe: "Recipe", steps: Iterable[int]) -> list[dict[str, Any]]:
    if recipe.optimizer.declared is None:
        return []
    names = dict.fromkeys(["lr", *recipe.all_schedules])
    return [{"update": t} | {name: recipe.value_at(name, t) for name in names} for t in steps]


def _model_facts(recipes: dict[str, "Recipe"], model: str, dtype: str) -> dict[str, Any]:
    from optfactory.cli.models import group_facts, read_model
    from optfactory.core.slots import DTYPES
    from optfactory.options import Choice

    if len(recipes) > 1:
        raise ArgumentError(f"Say with --name which recipe trains the model: {', '.join(recipes)}.")
    (recipe,) = recipes.values()
    if recipe.optimizer.declared is None:
        raise ArgumentError(f"{recipe.optimizer.name!r} is native, so its state is not known.")
    with at("--dtype"):
        dtype = Choice("", choices=DTYPES).check(dtype)
    return group_facts(recipe, read_model(model), dtype)


def _plot(recipes: dict[str, "Recipe"], total: int | None, steps: list[int], path: Path) -> None:
    from optfactory.cli.plot import plot_curves

    curves = {}
    for key, recipe in recipes.items():
        last = max([_last_step(recipe, total), *steps])
        points = sorted({*spread(last, _PLOTTED_POINTS), *_telling_steps(recipe, last)})
        for name in dict.fromkeys(["lr", *recipe.all_schedules]):
            label = f"{key}: {name}" if len(recipes) > 1 else name
            curves[label] = {t: recipe.value_at(name, t) for t in points}
    plot_curves(curves, path)
    note(f"Wrote {path}")


def _show(report: dict[str, Any]) -> None:
    say(yaml_text(report["recipe"]))
    if rates := report["rates"]:
        print_table(list(rates[0]), [list(rate.values()) for rate in rates])
    if "model" in report:
        say()
        _show_model(report["model"], report["recipe"]["optimizer"])


def _show_model(facts: dict[str, Any], main: dict[str, Any]) -> None:
    from rich.filesize import decimal

    def row(settings: Any, group: dict[str, Any], state: int) -> list[Any]:
        names, more = group["parameters"], len(group["parameters"]) - _NAMES_SHOWN
        listed = ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        return [settings, len(names), f"{group['values']:,}", decimal(state), listed]

    rows = []
    for group in facts["groups"]:
        same_rule = group["optimizer"] == main["name"]
        keys = [k for k, v in group["options"].items() if same_rule and main.get(k) != v]
        own = {key: group["options"][key] for key in ["lr", *keys]}
        rows.append(row([group["optimizer"], own], group, group["state_bytes"]))
    if facts["frozen"]["parameters"]:
        rows.append(row("frozen", facts["frozen"], 0))
    print_records(["Group", "Tensors", "Values", "State", "Parameters"], rows)
    say(f"\nOptimizer state: {decimal(facts['state_bytes'])}, for {facts['dtype']} weights.")
    if facts["uninitialised"]:
        say(f"Not counted, as they have no shape yet: {', '.join(facts['uninitialised'])}.")
