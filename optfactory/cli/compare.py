"""`optfactory compare`."""

import os
from functools import partial
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Annotated

import typer

from optfactory.cli import arguments
from optfactory.cli.output import print_json, print_table, progress, say, spread
from optfactory.errors import ArgumentError

if TYPE_CHECKING:
    from optfactory.testing import Comparison


def compare(
    source: arguments.RecipeSource,
    overrides: arguments.Overrides = None,
    model: Annotated[
        str, typer.Option(help="linear, mlp, conv, gru, lstm, gru_cell or lstm_cell.")
    ] = "mlp",
    bias: Annotated[bool, typer.Option(help="Whether the twins' layers have biases.")] = True,
    backend: Annotated[
        list[str] | None, typer.Option(help="Use only this backend. May be repeated.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Updates to train for.")] = 30,
    dtype: Annotated[str, typer.Option(help="float64 or float32.")] = "float64",
    engine: Annotated[str, typer.Option(help="auto, fused or array.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Seeds the weights and batches.")] = 0,
    total_steps: arguments.TotalSteps = None,
    steps_per_epoch: arguments.StepsPerEpoch = None,
    name: arguments.RecipeName = None,
    dialect: arguments.DialectName = None,
    allow_imports: arguments.AllowImports = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Train twin models on every backend. Exit with 1 if they part."""
    from dataclasses import asdict

    from optfactory.testing import Architecture, compare_twins

    read = partial(
        arguments.read_recipes,
        source,
        overrides,
        name,
        # The twins have no data set, so an epoch is a tenth of their run unless it is given.
        steps_per_epoch=steps_per_epoch or max((total_steps or steps) // 10, 1),
        dialect=dialect,
        allow_imports=allow_imports,
    )
    try:
        recipes = read(total_steps=total_steps)
    except ArgumentError as error:
        # Where nothing says how long the run is, it is this one.
        try:
            recipes = read(total_steps=total_steps or steps)
        except ArgumentError:
            raise error from None
    if len(recipes) > 1:
        raise ArgumentError(f"There are several recipes: {', '.join(recipes)}. Pass --name.")
    (recipe,) = recipes.values()
    architecture = Architecture.sample(model, bias=bias)
    choose_keras_backend()
    comparison = compare_twins(
        recipe,
        architecture,
        backends=backend or (),
        steps=steps,
        dtype=dtype,
        engine=engine,
        seed=seed,
        progress=progress,
    )
    if as_json:
        head = {"agree": comparison.agree, "model": architecture.model, "steps": steps}
        print_json(head | {"recipe": recipe.to_dict()} | asdict(comparison))
    else:
        say(f"{recipe.optimizer.name} on twin {architecture.model} models, {steps} updates\n")
        _show(comparison, steps)
    if not comparison.agree:
        raise typer.Exit(1)


def choose_keras_backend() -> None:
    """Keras asks for TensorFlow unless told otherwise, and fails to import without it."""
    usable = [
        package for package in ("tensorflow", "jax", "torch") if PathFinder.find_spec(package)
    ]
    if usable and usable[0] != "tensorflow":
        os.environ.setdefault("KERAS_BACKEND", usable[0])


def _show(comparison: "Comparison", steps: int) -> None:
    runs = comparison.outcomes.values()
    reference, *others = comparison.outcomes
    rows = [
        ["precision", *(run.dtype for run in runs)],
        *(
            [f"loss at update {t}", *(f"{run.losses[t]:.7f}" for run in runs)]
            for t in spread(steps - 1, 5)
        ),
        ["largest weight difference", "", *(f"{run.difference:.1e}" for run in [*runs][1:])],
        ["allowed", "", *(f"{run.allowed:.1e}" for run in [*runs][1:])],
        ["verdict", *(run.verdict for run in runs)],
    ]
    print_table(["", *comparison.outcomes], rows)
    say()
    for name, reason in comparison.left_out.items():
        say(f"Left out {name}: {reason}")
    for remark in comparison.remarks:
        say(remark)
    verdicts = {name: run.verdict for name, run in comparison.outcomes.items()}
    if drifted := [name for name in others if verdicts[name] == "rounding"]:
        say(
            f"Training magnified rounding errors on {', '.join(drifted)}. Given the same "
            "gradients, the optimizers agree."
        )
    if parted := [name for name in others if verdicts[name] == "parts"]:
        say(f"The twins part: {', '.join(parted)} did not follow {reference}.")
    elif others:
        say(f"The twins agree. The weights moved by up to {comparison.moved:.2g}.")
    else:
        say(f"Only {reference} ran, so there was nothing to compare it with.")
