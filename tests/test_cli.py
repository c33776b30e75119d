"""`list`, `describe` and `explain`, and what all commands share."""

import json
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import numpy as np
import pytest
from ruamel.yaml import YAML
from safetensors.numpy import save_file
from typer.testing import CliRunner

import optfactory as of
from optfactory import registry
from optfactory.cli import app

RECIPE = """
optimizer: {name: adamw, lr: 1.0, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 10%}
groups:
  - {max_ndim: 1, weight_decay: 0}
  - {match: "head.*", frozen: true}
"""
FRAMEWORKS = ["torch", "chainer", "jax", "keras", "flax", "optax", "mlx", "numba", "matplotlib"]


def run(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout, parse_constant=pytest.fail)


def run_without(packages, *arguments):
    """Run the command in a process where these packages cannot be imported."""
    code = f"""
        import sys
        class Absent:
            def find_spec(self, name, *_):
                if name in {packages!r}:
                    raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
        sys.meta_path.insert(0, Absent())
        from optfactory.cli import main
        main()
    """
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return ["recipe.yaml", "--total-steps", 100]


def test_list_needs_nothing_heavy():
    listed = run_without([*FRAMEWORKS, "numpy", "rich", "ruamel"], "list", "--json")
    names = json.loads(listed.stdout)
    assert names["optimizers"] == of.list_optimizers() and "cosine" in names["schedules"]
    assert "adamw" in run("list").stdout


def test_describe_shows_formula_arguments_and_conventions():
    facts = report("describe", "RMSprop")
    assert "sqrt" in facts["formula"]
    assert facts["arguments"]["rho"]["default"] == 0.99
    assert "alpha" in facts["arguments"]["rho"]["aliases"]
    assert facts["conventions"]["keras"]["defaults"]["rho"] == 0.9
    assert facts["conventions"]["torch"]["defaults"] == {}
    assert (
        report("describe", "adam", "--convention", "keras")["arguments"]["eps"]["default"] == 1e-7
    )


def test_every_formula_shows_its_weight_decay():
    for entry in registry.entries("optimizers"):
        facts = report("describe", entry.name)
        assert "weight_decay" in facts["formula"] or "weight_decay" not in facts["arguments"], entry


def test_a_narrow_terminal_breaks_no_name(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    app(["describe", "adam"], standalone_mode=False)
    text = capsys.readouterr().out
    assert "\ndecoupled_weight_decay\n" in text and "weight_decay_rate=0" in text


@pytest.mark.parametrize("kind", ["optimizers", "schedules"])
def test_every_built_in_can_be_described(kind):
    for entry in registry.entries(kind):
        if entry.distribution == "optfactory":
            text, facts = run("describe", entry.name).stdout, report("describe", entry.name)
            assert facts["summary"] and all(name in text for name in facts["arguments"])


def test_describe_reads_a_builders_parser(monkeypatch):
    class Mine(of.OptimizerFactoryInterface):
        """My [bold]own[/bold]."""

        @staticmethod
        def add_arguments(parser):
            parser.add_argument("--speed", default=3, help="[/nonsense]")

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", registry._loaded.copy())
    of.register("mine", Mine, backend="numpy")
    text = run("describe", "mine").stdout
    assert all(part in text for part in ("numpy", "[bold]own[/bold]", "speed", "[/nonsense]"))
    assert "mine" in report("list", "--backend", "numpy")["optimizers"]


def test_explain_shows_a_recipe_that_loads_back(recipe):
    written = run("explain", *recipe, "optimizer.lr=1e-4").stdout.partition("\n\n")[0]
    expected = of.load_recipe("recipe.yaml", total_steps=100, overrides=["optimizer.lr=1e-4"])
    assert "beta2: 0.999" in written
    assert of.load_recipe(YAML(typ="safe").load(written)) == expected


def test_explain_shows_rates(recipe):
    rates = report("explain", *recipe, "--at", "0,55", "--at", 100)["rates"]
    assert [rate["update"] for rate in rates] == [0, 55, 100]
    assert [rate["lr"] for rate in rates] == pytest.approx([0.1, 0.5, 0])
    assert {0, 10, 100} <= {rate["update"] for rate in report("explain", *recipe)["rates"]}


def test_explain_shows_an_imported_models_groups(recipe, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    return nn.ModuleDict({'body': nn.Linear(30, 20), 'head': nn.Linear(20, 2)})\n"
    )
    model = report("explain", *recipe, "--model", "net.py:make")["model"]
    assert [(g["parameters"], g["options"]["weight_decay"]) for g in model["groups"]] == [
        (["body.weight"], 0.1),
        (["body.bias"], 0),
    ]
    assert model["frozen"] == {"parameters": ["head.weight", "head.bias"], "values": 42}
    assert model["state_bytes"] == 2 * 4 * 620
    factored = report("explain", "adafactor", "--model", "net.py:make")["model"]
    assert factored["state_bytes"] == 4 * ((30 + 20) + 20 + (20 + 2) + 2)


def test_explain_reads_shapes_from_safetensors(recipe):
    save_file({"w": np.zeros((3, 4)), "head.b": np.zeros(3)}, "model.safetensors")
    arguments = ["accumulate=2", "--model", "model.safetensors", "--dtype", "float64"]
    assert report("explain", *recipe, *arguments)["model"]["state_bytes"] == 3 * 8 * 12


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_explain_agrees_with_the_state_that_is_allocated(recipe, state_dtype):
    import torch

    weight = torch.nn.Parameter(torch.zeros(30, 20))
    save_file({"w": weight.detach().numpy()}, "model.safetensors")
    state = of.build({"optimizer": "adam", "state_dtype": state_dtype}, [weight]).state[weight]
    explained = report(
        "explain", "adam", f"state_dtype={state_dtype}", "--model", "model.safetensors"
    )
    assert explained["model"]["state_bytes"] == sum(t.nbytes for t in state.values() if t.ndim)


def test_explain_plots_several_recipes(recipe, tmp_path):
    recipes = {
        "gen$\\x$": {"optimizer": "adam", "schedule": "linear"},
        "critic": {"optimizer": "sgd"},
    }
    (tmp_path / "gan.json").write_text(json.dumps({"optimizers": recipes}))
    both = report("explain", "gan.json", "--total-steps", 9, "--plot", "rates.svg")
    assert list(both["optimizers"]) == list(recipes)
    ids = {element.get("id") for element in ElementTree.parse("rates.svg").iter()}
    assert {"axes_1", "axes_2"} <= ids
    critic = report("explain", "gan.json", "--total-steps", 9, "--name", "critic")
    assert critic["recipe"]["optimizer"]["name"] == "sgd"


def test_commands_run_with_no_framework(recipe):
    assert (
        "Optimizer state" in run_without(FRAMEWORKS, "explain", *recipe, "--model", "lstm").stdout
    )
    assert (
        "optfactory[plot]" in run_without(FRAMEWORKS, "explain", "adam", "--plot", "a.png").stderr
    )
    compared = run_without(FRAMEWORKS, "compare", *recipe)
    assert compared.returncode == 0, compared.stderr
    assert "Left out pytorch: torch is not installed." in compared.stdout
    assert "Only numpy ran" in compared.stdout and "Training on numpy" in compared.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["describe", "adamww"], "Did you mean 'adamw'?"),
        (["describe", "[/bold]"], "'[/bold]'"),
        (["describe", "cosine", "--convention", "keras"], "has no conventions"),
        (["explain", "missing.yaml"], "missing.yaml"),
        (["explain", "recipe.yaml"], "Pass --total-steps."),
        (["explain", "os:system"], "--allow-imports"),
        (["explain", "adam", "optimizer.weight_deacy=1"], "Did you mean 'weight_decay'?"),
        (["explain", "adam", "optimizer.\x1b[2J=1"], "optimizer.\\x1b[2J"),
        (["explain", "adam", "--at", "-1"], "--at: Expected a whole number"),
        (["explain", "adam", "--name", "x"], "Unknown recipe 'x'"),
        (["explain", "adam", "--model", "resnet"], "Cannot tell what model"),
        (["explain", "adam", "--model", "nowhere:make"], "No module named 'nowhere'"),
        (["explain", "adam", "--model", "missing.safetensors"], "Cannot load the model"),
        (["explain", "adam", "--plot", "recipe.yaml"], "End its name in .png"),
        (["explain", "adam", "--plot", "missing/a.png"], "Cannot write"),
    ],
)
def test_bad_input_is_one_clean_line(recipe, arguments, message):
    result = run(*arguments, exit_code=2)
    assert result.stdout == "" and result.stderr.startswith("Error: ")
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_errors_speak_of_the_command_line(tmp_path):
    assert "optimizer.lr" in run("explain", "adam", "lr=1", exit_code=2).stderr
    (path := tmp_path / "args.yaml").write_text("{opt: sgd, lr: 0.1, sched: cosine}")
    assert "--steps-per-epoch" in run("convert", path, exit_code=2).stderr


def test_a_name_with_a_dot_is_not_taken_for_a_file():
    assert report("explain", "torch.SGD", "optimizer.lr=0.5")["recipe"]["optimizer"]["lr"] == 0.5
    assert "--allow-imports" in run("explain", "package.module:Class", exit_code=2).stderr
    assert "Cannot read the file" in run("explain", "torch.yaml", exit_code=2).stderr
