import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import optfactory as of

CLEAN = {
    "optimizer": {"name": "adamw", "lr": 0.001, "betas": [0.9, 0.95], "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup_steps": 10, "total_steps": 100},
    "groups": [{"max_ndim": 1, "weight_decay": 0}, {"match": "a*", "optimizer": "sgd"}],
    "clip": {"norm": 1.0},
}
YAML = """\
Optimizer:
  <<: {name: AdamW, learning-rate: 5}
  learning-rate: 1e-3
  betas: [0.9, 0.95]
  weight-decay: '0.1'
schedule: {name: Cosine, warmup_steps: 10%, total_steps: 1e2}
groups:
- {max_ndim: 1, Weight_Decay: 0}
- {match: a*, optimizer: SGD}
clip: 1
"""
TOML = """\
clip = 1.0
optimizer = {name = "adamw", lr = 1e-3, b1 = 0.9, b2 = 0.95, weight_decay = 0.1}
schedule = {name = "cosine", warmup_steps = 10, total_steps = 100}
groups = [{max_ndim = 1, weight_decay = 0}, {match = "a*", optimizer = "sgd"}]
"""


def load(tmp_path, content, name="r.yaml", **arguments):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return of.load_recipe(tmp_path / name, **arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"), [("r.YML", YAML), ("r.toml", TOML), ("r.json", json.dumps(CLEAN, indent=1))]
)
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    content = text.replace("\n", newline).encode(encoding)
    assert load(tmp_path, content, name) == of.load_recipe(CLEAN)


def test_omegaconf_resolves_and_names_what_it_cannot():
    config = OmegaConf.create(CLEAN | {"clip": {"norm": "${groups.0.max_ndim}"}})
    assert of.load_recipe(config) == of.load_recipe(CLEAN)
    config.optimizer.lr = "???"
    with pytest.raises(of.OptFactoryError, match="optimizer.lr.*Missing mandatory"):
        of.load_recipe(config)


def test_a_recipe_is_immutable_and_comes_back_equal():
    recipe = of.load_recipe(CLEAN)
    copies = json.loads(json.dumps(recipe.to_dict(), allow_nan=False))
    assert of.load_recipe(copies) == pickle.loads(pickle.dumps(recipe)) == recipe
    assert hash(copy.deepcopy(recipe)) == hash(recipe)
    with pytest.raises(AttributeError):
        recipe.accumulate = 2
    with pytest.raises(TypeError):
        recipe.optimizer.options["lr"] = 2


def test_overrides_replace_any_spelling(tmp_path):
    overrides = ["optimizer.lr=1e-4", "optimizer.beta2=0.5", "groups.1.frozen=true", "clip.p=inf"]
    found = load(tmp_path, YAML, overrides=overrides).to_dict()
    assert [found["optimizer"][key] for key in ("lr", "beta1", "beta2")] == [1e-4, 0.9, 0.5]
    assert found["groups"][1]["frozen"]
    assert (found["clip"]["norm"], found["clip"]["p"]) == (1, "inf")
    for wrong in ("optimizer.lr", "groups.7.lr=1", "optimiser.lr=1", "optimizer.lr=["):
        with pytest.raises(of.OptFactoryError):
            load(tmp_path, YAML, overrides=[wrong])


def test_keywords_override_a_recipe():
    opt = of.build(of.load_recipe(CLEAN), {"a": np.ones(1), "b": np.ones(1)}, learning_rate=0.5)
    assert opt.lr == 0.05


def test_several_named_recipes():
    both = {"optimizers": {"generator": CLEAN, "critic": {"optimizer": "sgd"}}}
    assert list(of.load_recipes(both)) == ["generator", "critic"]
    assert of.load_recipe(both, name="generator") == of.load_recipe(CLEAN)
    with pytest.raises(of.OptFactoryError, match="generator, critic"):
        of.load_recipe(both)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {name: adam, weight_deacy: 1}", "optimizer.weight_deacy.*'weight_decay'"),
        ("optimizer: {name: adam, lr: 1, learning_rate: 1}", "both set lr"),
        ("optimizer: {name: adam, lr: 1, lr: 2}", "'lr' is repeated"),
        ("optimizer: {name: adam, lr: -1}", "optimizer.lr: Expected a number >= 0"),
        ("optimizer: {name: adam, lr: .nan}", "optimizer.lr"),
        ("optimizer: {name: adam, lr: true}", "optimizer.lr"),
        ("optimizer: {name: adam, lr: 0,001}", "Unknown argument"),
        ("optimizer: adam\nshedule: cosine", "shedule.*Did you mean 'schedule'"),
        ("optimizer: adam\ngroups: [{mtch: a, lr: 1}]", r"groups\[0\].mtch.*'match'"),
        ("optimizer: adam\ngroups: [{regex: '(', lr: 1}]", "not a regular expression"),
        ("optimizer: adam\ngroups: [{match: a}]", "sets nothing"),
        ("optimizer: adam\nclip: {norm: 1, value: 1}", "exactly one"),
        ("optimizer: adam\nclip: 0", "> 0"),
        ("optimizer: adam\naccumulate: 1.5", "whole number"),
        ("optimizer: adam\n---\noptimizer: sgd", "single document"),
        ("", "empty"),
        ("- adam", "mapping"),
        ("optimizer: os:system", "allow_imports"),
        ("optimizer: adam\ngroups: [{optimizer: 'os:system'}]", "allow_imports"),
        ("optimizer: !!python/object/apply:os.getcwd []", "python/object"),
        ("optimizer: &a [*a]", "levels deep"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(of.OptFactoryError, match=f"(?s)r.yaml.*{message}"):
        load(tmp_path, text)


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    lists = [f"k{i}: &k{i} [{f'*k{i - 1}, ' * 9}]" for i in range(1, 25)]
    merges = [f"k{i}: &k{i} {{<<: [{f'*k{i - 1}, ' * 9}]}}" for i in range(1, 12)]
    files = {
        "lists.yaml": "\n".join(["k0: &k0 1", *lists]),
        "merges.yaml": "\n".join(["k0: &k0 {a: 1}", *merges]),
        "large.yaml": "#" * 2**21,
        **{f"deep.{kind}": "[" * 10**6 for kind in ("yaml", "json")},
        "deep.toml": "a = " + "[" * 10**6,
        "dotted.toml": "a" + ".a" * 400_000 + " = 1",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    code = (
        "import resource, sys, optfactory as of\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))\n"
        "for path in sys.argv[1:]:\n"
        "    try: of.load_recipe(path)\n"
        "    except of.OptFactoryError as error: print(error)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, *files], cwd=tmp_path, text=True, timeout=120
    )
    reasons = ("values, once aliases are expanded.", "levels deep.", "MiB.")
    assert [line.endswith(reasons) for line in output.splitlines()] == [True] * len(files)


WORDS = st.sampled_from(
    """name optimizer optimizers schedule schedules groups clip lr betas match regex kind phases
    steps sequence cosine step adam sgd muon torch.SGD convention keras total_steps milestones
    multi_step norm p layers layer_decay frozen accumulate nonfinite 10% fused capturable""".split()
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)
PATHS = st.lists(WORDS | st.just("0"), max_size=2).map(".".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([*CLEAN, "schedules", "groups.0"]), PATHS, VALUES)
def test_nothing_but_our_error_leaves_the_loader(section, path, value):
    try:
        recipe = of.load_recipe(CLEAN, overrides={f"{section}.{path}".rstrip("."): value})
    except of.OptFactoryError as error:
        assert str(error)
    else:
        assert repr(of.load_recipe(recipe.to_dict()).to_dict()) == repr(recipe.to_dict())


def test_overrides_may_be_none_and_not_a_number():
    recipe = {"optimizer": "adam"}
    assert of.load_recipe(recipe, overrides=None) == of.load_recipe(recipe)
    with pytest.raises(of.OptFactoryError, match="An override looks like"):
        of.load_recipe(recipe, overrides=3)


@pytest.mark.parametrize("text", ["accumulate: 0x{}", "? 0x{}\n: 1"])
def test_a_number_too_long_to_print_is_refused(tmp_path, text):
    path = tmp_path / "recipe.yaml"
    path.write_text("optimizer: adam\n" + text.format("f" * 5000))
    with pytest.raises(of.OptFactoryError, match="600 digits"):
        of.load_recipe(path)


def test_an_override_replaces_another_spelling_of_a_schedules_option():
    cosine = {"name": "cosine", "warmup": 5, "total_steps": 50}
    sequence = {"name": "sequence", "phases": [cosine]}
    for section, path in (
        ({"schedule": cosine}, "schedule"),
        ({"schedules": {"lr": cosine}}, "schedules.lr"),
        ({"schedule": sequence}, "schedule.phases.0"),
    ):
        found = of.load_recipe({"optimizer": "sgd"} | section, overrides=f"{path}.warmup_steps=10")
        assert found.lr_at(0) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("block.yaml", "optimizer:\n  name: adam\n  betas: (0.8, 0.95)  # As in Python.\n  lr: 1"),
        ("flow.yaml", "optimizer: {name: adam, betas: (0.8, 0.95), lr: 1}"),
        ("tight.yaml", "optimizer: {betas: (.8,9.5e-1,), name: adam, lr: 1}"),
        ("dumped.yaml", "optimizer: {name: adam, lr: 1, betas: !!python/tuple [0.8, 0.95]}"),
        ("quoted.toml", 'optimizer = {name = "adam", lr = 1, betas = "(0.8, 0.95)"}'),
        ("quoted.json", '{"optimizer": {"name": "adam", "lr": 1, "betas": "[0.8, 0.95]"}}'),
        ("espnet.yaml", "optim: adam\noptim_conf: {betas: (0.8, 0.95), lr: 1}"),
        ("timm.yaml", "opt: adam\nopt_betas: (0.8, 0.95)\nlr: 1\nsched: none"),
    ],
)
def test_betas_may_be_typed_as_a_tuple(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    options = of.load_recipe(tmp_path / name).optimizer.options
    assert (options["beta1"], options["beta2"], options["lr"]) == (0.8, 0.95, 1)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.betas=(0.8, 0.95)"],
        ["optimizer.betas=0.8,0.95"],
        ["optimizer={name: adam, betas: (0.8, 0.95)}"],
        ["optimizer.betas=(0.8,0.5)", "optimizer.beta2=0.95"],
        {"optimizer.betas": "(0.8, 0.95)"},
    ],
)
def test_an_override_may_be_typed_as_a_tuple(overrides):
    options = of.load_recipe({"optimizer": "adam"}, overrides=overrides).optimizer.options
    assert (options["beta1"], options["beta2"]) == (0.8, 0.95)


@pytest.mark.parametrize("betas", ["(0.9)", "(0.9, fast)", "(0.9, 0.9, 0.9)", "(0,9, 0,999)"])
def test_a_tuple_that_is_not_the_betas_is_refused(betas):
    with pytest.raises(of.OptFactoryError, match="optimizer.betas"):
        of.load_recipe({"optimizer": {"name": "adam", "betas": betas}})
