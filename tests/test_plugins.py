"""Discovery, with real distributions on the path of a new interpreter."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import importlib_metadata
import pytest

import optfactory as of

ROOT = Path(__file__).parents[1]
LION = "from optfactory.rules.lion import lion as rule"
ASK = """
import json, sys, numpy, optfactory as of
answers = {}
for question in sys.argv[1:]:
    name, _, backend = question.partition(" on ")
    try:
        builder = of.dynamic_import_optimizer(name, backend or "numpy")
        builder.build({"w": numpy.ones(2)})
        answers[question] = "built: " + builder.__doc__
    except of.OptFactoryError as error:
        answers[question] = str(error)
print(json.dumps({**answers, "modules": list(sys.modules), "listed": of.list_optimizers()}))
"""


def install(site, distribution, points, source=LION, group="optimizers"):
    """Lay a distribution out as an installer does."""
    module = distribution.replace("-", "_")
    info = site / f"{module}-1.0.dist-info"
    info.mkdir(parents=True)
    (site / f"{module}.py").write_text(source)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[optfactory.{group}]\n{points}\n")


def python(sites, *arguments, cwd=None, **variables):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sites)), **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)


def ask(sites, *questions, **variables):
    done = python(sites, "-c", ASK, *questions, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    site, second = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("second")
    install(site, "good", "good = good:rule", f"print('hello')\n{LION}")
    install(second, "good", "good = good:rule")
    install(site, "raises", "raises = raises:rule", "raise RuntimeError('no licence server')")
    install(site, "exits", "exits = exits:rule", "raise SystemExit(3)")
    install(site, "first", "twice = first:rule")
    install(site, "second", "twice = second:rule", "from optfactory.rules.sgd import sgd as rule")
    install(site, "usurper", "adam = usurper:rule")
    future = f"import dataclasses\n{LION}\nrule = dataclasses.replace(rule, interface=2)"
    install(site, "future", "future = future:rule", future)
    install(site, "wrong", "wrong = wrong:rule", "rule = 3")
    install(site, "misfiled", "misfiled = misfiled:rule", group="optimisers")
    install(site, "damaged", "no equals sign here")
    builder = "import optfactory as of\nclass Own(of.OptimizerFactoryInterface):\n"
    builder += "    'A builder.'\n    from_args = staticmethod(lambda target, args: None)"
    install(site, "native", "own = native:Own\nlion = native:Own", builder, "builders.numpy")
    install(site, "spelled", "My-Opt = spelled:rule\nmy.dotted = spelled:rule")
    install(site, "aliased", "by_alias = aliased:Own", builder, "builders.torch")
    install(site, "homeless", "homeless = homeless:Own", builder, "builders.pytroch")
    catalog = "from optfactory.catalogs import Catalog\n"
    catalog += "c = Catalog(backend='numpy', load=lambda: __import__('absent'), construct=print)"
    install(site, "hollow", "hollow = hollow:c", catalog, "catalogs")
    for framework in ("torch", "chainer", "jax", "keras", "mlx"):
        (site / f"{framework}.py").write_text("raise OSError('libcudart.so is missing')")
    return site, second


@pytest.fixture(scope="module")
def answers(sites):
    names = "raises exits twice twice@first twice@second adam adam@optfactory future wrong own lion"
    on = ["sgd on pytorch", "torch.SGD on pytorch", "own on jax", "by_alias on pytorch"]
    return ask(sites, *names.split(), *on, "good", "sgd", "my-opt", "MY_OPT")


def test_a_plugin_that_raises_on_import_shows_its_distribution_and_cause(answers):
    assert "from raises: RuntimeError: no licence server" in answers["raises"]
    assert "from exits: SystemExit" in answers["exits"]
    assert answers["good"].startswith("built") and answers["sgd"].startswith("built")


def test_a_framework_that_cannot_be_imported_shows_the_cause(answers):
    assert "OSError: libcudart.so is missing" in answers["sgd on pytorch"]
    assert "OSError: libcudart.so is missing" in answers["torch.SGD on pytorch"]


def test_a_distribution_listed_twice_is_one_plugin(answers):
    assert answers["listed"].count("good") == 1 and answers["good"].startswith("built")


def test_a_conflict_names_both_sides_and_the_way_to_choose(answers):
    assert "first and second each provide 'twice'" in answers["twice"]
    assert "'adam@optfactory' or 'adam@usurper'" in answers["adam"]
    assert "native and optfactory each provide 'lion'" in answers["lion"]
    assert "sign momentum" in answers["twice@first"] != answers["twice@second"]
    assert answers["twice@second"] == answers["sgd"]
    assert answers["adam@optfactory"].startswith("built")


def test_the_environment_can_settle_conflicts(sites):
    answers = ask(sites, "twice", "sgd", "adam", "lion", OPTFACTORY_PREFER="Second, native,usurper")
    assert answers["twice"] == answers["sgd"] and "sign momentum" in answers["adam"]
    assert answers["lion"] == "built: A builder."


def test_every_spelling_of_a_name_or_a_backend_finds_the_plugin(answers):
    assert answers["my-opt"] == answers["MY_OPT"] == answers["good"]
    assert answers["by_alias on pytorch"] == "built: A builder."


def test_other_faults_are_explained(answers):
    assert "written for plugin interface 2" in answers["future"]
    assert "should be a Rule, but wrong:rule is 3" in answers["wrong"]
    assert answers["own"] == "built: A builder." and "only for numpy" in answers["own on jax"]


def test_a_frozen_application_is_told_how_to_include_metadata(tmp_path):
    (tmp_path / "optfactory").symlink_to(Path(of.__file__).parent)
    for path in Path(importlib_metadata.__file__).parents[1].iterdir():
        if not path.name.endswith("-info") and path.name != "optfactory":
            (tmp_path / path.name).symlink_to(path)
    code = "import optfactory; optfactory.list_optimizers()"
    error = python([], "-S", "-c", code, cwd=tmp_path).stderr
    assert "metadata is missing" in error and "--copy-metadata optfactory" in error


def test_asking_for_one_of_200_plugins_imports_one(tmp_path):
    for index in range(200):
        install(tmp_path, f"many-{index}", f"many_{index} = many_{index}:rule")
    answers = ask([tmp_path], "many_7")
    assert [name for name in answers["modules"] if name.startswith("many_")] == ["many_7"]
    assert sum(name.startswith("many_") for name in answers["listed"]) == 200


@pytest.mark.parametrize("flags", [[], ["--load"]])
def test_the_plugins_command_reports_every_fault(sites, flags):
    done = python(sites, "-m", "optfactory", "plugins", "--json", *flags)
    status = {(p["distribution"], p["name"]): p["status"] for p in json.loads(done.stdout)}
    expected = {
        ("good", "good"): "ok",
        ("native", "own"): "ok",
        ("optfactory", "sgd"): "ok",
        ("future", "future"): "other interface",
        ("damaged", "entry_points.txt"): "broken",
        ("optfactory", "jax"): "broken" if flags else "ok",
        ("spelled", "my_opt"): "ok",
        ("spelled", "my.dotted"): "broken",
        ("homeless", "homeless"): "unavailable",
        **{(name, name): "broken" for name in ("raises", "exits", "wrong", "misfiled", "hollow")},
        **dict.fromkeys(
            [("first", "twice"), ("optfactory", "adam"), ("native", "lion")], "conflict"
        ),
    }
    assert {key: status[key] for key in expected} == expected and done.returncode == 1
    table = python(sites, "-m", "optfactory", "plugins", "--no-load").stdout
    assert "twice (conflict)" in table and "good 1.0" in table and "hello" not in table


def test_the_plugins_command_looks_for_frameworks_without_importing_them():
    code = "import sys; sys.modules['chainer'] = None; from optfactory.cli import app; "
    code += "app(['plugins', '--json'], standalone_mode=False); "
    code += "print(*sys.modules, file=sys.stderr)"
    done = python([ROOT], "-c", code)
    status = {p["name"]: p["status"] for p in json.loads(done.stdout) if p["kind"] == "backends"}
    assert (status["pytorch"], status["keras"], status["chainer"]) == ("ok", "ok", "unavailable")
    assert not {"torch", "jax", "keras"} & set(done.stderr.split())


def test_the_plugins_command_lists_a_catalog():
    done = python([], "-m", "optfactory", "plugins", "--catalog", "chainer")
    assert "not portable" in done.stdout and "chainer.SMORMS3" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--backend"]])
def test_a_generated_plugin_installs_and_passes(sites, tmp_path, flags, monkeypatch):
    monkeypatch.delenv("PIP_BUILD_CONSTRAINT", raising=False)  # It needs an isolated build.
    done = python([], "-m", "optfactory", "new-plugin", "My-Own", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    package, site = tmp_path / "optfactory-my-own", tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    done = python([], "-m", "pip", "install", "--quiet", *offline, package)
    assert done.returncode == 0, done.stderr
    # With the frameworks out of the way, this is quick.
    for framework in ("torch", "chainer", "jax", "keras", "mlx"):
        shutil.copy(sites[0] / f"{framework}.py", site)
    done = python([site], "-m", "pytest", "-q", cwd=package, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout
    if not flags:
        done = python([site], "-m", "optfactory", "check", "my-own")
        assert "6 passed, 0 failed" in done.stdout and "Not checked on jax" in done.stderr


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "rule") for name in ("", "1st", "../up", 'a"b', "é", "a\n", "Adam", "taken", "torch")]
    + [("torch", "backend"), ("numpy", "backend"), ("adam", "backend")],
)
def test_new_plugin_refuses_a_bad_or_taken_name(tmp_path, name, kind):
    from optfactory.scaffold import write_plugin

    (tmp_path / "optfactory-taken").mkdir()
    with pytest.raises(of.OptFactoryError):
        write_plugin(name, kind, tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["optfactory-taken"]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("plugins/*/optfactory_*/*.py")), ids=lambda p: p.name
)
def test_the_bundled_plugins_import_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "optfactory":
            names = [alias.name for alias in node.names]
            assert not [part for part in (*node.module.split("."), *names) if part.startswith("_")]
            assert f"`{node.module}`" in (ROOT / "docs/plugins.md").read_text()
