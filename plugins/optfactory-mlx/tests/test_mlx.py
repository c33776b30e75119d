import copy
import os
import pickle
from functools import partial
from operator import setitem
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from optfactory_mlx import describe

import optfactory as of
from optfactory.testing import make_twin
from optfactory.testing.conformance import backend_checks

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.05},
    "schedule": {"name": "linear", "warmup_steps": 2, "total_steps": 6},
    "clip": {"norm": 1.0},
    "accumulate": 2,
}


@pytest.fixture(autouse=True)
def unfused():
    """Trace as `mx.compile` does only where a test asks: on Linux each kernel costs a g++ run."""
    mx.disable_compile()
    yield
    mx.disable_compile() if "MLX_DISABLE_COMPILE" in os.environ else mx.enable_compile()


def make_model():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def flat(tree):
    return np.concatenate([np.array(x.astype(mx.float32)).ravel() for _, x in tree_flatten(tree)])


def stepper(model, opt, compiled=False):
    def step(x):
        _, grads = nn.value_and_grad(model, lambda: (model(x) ** 2).sum())()
        opt.update(model, grads)

    state = [model.state, opt.state]
    return mx.compile(step, state, state) if compiled else step


def train(model, opt, steps, compiled=False):
    step = stepper(model, opt, compiled)
    for index in steps:
        step(mx.random.normal((5, 3), key=mx.random.key(index)))
    return flat(model.parameters())


@pytest.mark.parametrize("check", backend_checks("mlx"), ids=str)
def test_conformance(check):
    check()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("AdamW", {"betas": [0.8, 0.9]}),
        ("RMSprop", {"alpha": 0.9}),
        ("Lion", {}),
    ],
)
def test_its_convention_takes_the_steps_of_mlx(name, options):
    ours, theirs = make_model(), make_model()
    opt = of.build(name, ours, convention="mlx", learning_rate=0.01, **options)
    assert isinstance(opt, optimizers.Optimizer)
    wanted = train(theirs, getattr(optimizers, name)(0.01, **options), range(5))
    np.testing.assert_allclose(train(ours, opt, range(5)), wanted, atol=1e-6)
    assert opt.step.item() == 5


def test_a_whole_recipe_runs_under_compile():
    eager, model = make_model(), make_model()
    wanted = train(eager, of.build(RECIPE, eager), range(8))
    mx.enable_compile()
    opt = of.build(RECIPE, model)
    np.testing.assert_allclose(train(model, opt, range(8), compiled=True), wanted, atol=1e-6)
    assert of.current_lr(opt) == pytest.approx(of.load_recipe(RECIPE).lr_at(4))
    assert opt.learning_rate.item() == pytest.approx(of.current_lr(opt))

    before = flat(model.parameters())
    step = stepper(model, opt, compiled=True)
    step(mx.full((5, 3), mx.nan)), step(mx.ones((5, 3)))
    assert (flat(model.parameters()) == before).all()
    of.add_observer(opt, "count")
    with pytest.raises(of.OptFactoryError, match="cannot call observers"):
        step(mx.ones((5, 3)))


def test_new_numbers_reach_a_compiled_step():
    mx.enable_compile()
    params, grads = {"w": mx.array([1.0])}, {"w": mx.array([2.0])}
    opt = of.build("sgd", params, lr=0.1)
    state = [params, opt.state]
    step = mx.compile(partial(opt.update, params), state, state)
    step(grads)
    opt.learning_rate = 0.2
    step(grads)
    assert params["w"].item() == pytest.approx(0.4)
    opt.weight_decay = 0.5
    step(grads)
    assert params["w"].item() == pytest.approx(0.4 - 0.2 * (2 + 0.5 * 0.4))
    opt.weight_decay, params["w"] = 0, mx.zeros(1)
    for rate in (1.0, 2.0):
        opt.state["learning_rate"] = rate
        step(grads)
    assert params["w"].item() == -6


def test_a_large_parameter_is_updated_without_a_copy_and_old_values_that_are_held_stay():
    mx.enable_compile()
    params, grads = {"w": mx.ones(2**18)}, {"w": mx.ones(2**18)}
    first = params["w"]
    with mx.stream(mx.cpu):
        opt = of.build("sgd", params, momentum=0.5)
        for _ in range(2):
            mx.eval(params, grads, opt.state), mx.synchronize(), mx.reset_peak_memory()
            before = mx.get_active_memory()
            opt.update(params, grads)
        mx.eval(params, opt.state)
    assert mx.get_peak_memory() - before < first.nbytes
    assert (first == 1).all() and (params["w"] == -1.5).all()


def test_options_are_checked_attributes():
    opt = of.build("adam", make_model(), lr=0.5)
    assert (opt.learning_rate.item(), opt.betas, opt.eps) == (0.5, [0.9, 0.999], 1e-8)
    opt.betas = (0.5, 0.6)
    assert (opt.beta1, opt.beta2) == (0.5, 0.6)
    for name, value, message in [("eps", -1, ">= 0"), ("amsgrad", True, "Build it again")]:
        with pytest.raises(of.OptFactoryError, match=message):
            setattr(opt, name, value)
    with pytest.raises(of.OptFactoryError, match="schedule sets it"):
        of.build(RECIPE, make_model()).learning_rate = 0.1


def scale_in_place(opt):
    opt.state["learning_rate"] *= 0.5


def scale_the_attribute(opt):
    opt.learning_rate *= 0.5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda opt: setitem(opt.state, "learning_rate", mx.array(9.0)),
        lambda opt: opt.state.update(learning_rate=9.0),
        scale_in_place,
        scale_the_attribute,
    ],
)
def test_writing_a_scheduled_entry_of_the_state_is_an_error(write, compiled):
    mx.enable_compile() if compiled else None
    params, schedule = {"w": mx.zeros(1)}, {"name": "linear", "total_steps": 4}
    opt = of.build({"optimizer": {"name": "sgd", "lr": 1}, "schedule": schedule}, params)
    step, state = partial(opt.update, params), [params, opt.state]
    step = mx.compile(step, state, state) if compiled else step
    for rate in (1, 0.75):
        with pytest.raises(of.OptFactoryError, match="learning_rate.*schedule sets it"):
            write(opt)
        assert opt.learning_rate.item() == rate
        step({"w": mx.ones(1)})
    opt.state.update(copy.deepcopy(opt.state))
    step({"w": mx.ones(1)})
    assert params["w"].item() == -(1 + 0.75 + 0.5)


def test_scaling_a_scheduled_rate_through_an_alias_is_an_error():
    model, untouched = make_model(), make_model()
    opt = of.build(RECIPE, model)
    rate = opt.learning_rate
    rate *= 0.5
    with pytest.raises(of.OptFactoryError, match="learning_rate.*schedule sets it"):
        train(model, opt, range(1))
    wanted = train(untouched, of.build(RECIPE, untouched), range(4))
    assert (train(model, opt, range(4)) == wanted).all()


def test_two_scheduled_updates_fit_in_one_compiled_step():
    mx.enable_compile()
    params, grads = {"w": mx.zeros(1)}, {"w": mx.ones(1)}
    schedule = {"name": "linear", "total_steps": 4}
    opt = of.build({"optimizer": {"name": "sgd", "lr": 1}, "schedule": schedule}, params)
    state = [params, opt.state]
    mx.compile(lambda g: [opt.update(params, g) for _ in range(2)], state, state)(grads)
    opt.update(params, grads)
    assert params["w"].item() == -(1 + 0.75 + 0.5)
    with pytest.raises(of.OptFactoryError, match="schedule sets it"):
        opt.learning_rate += 1
    opt.update(params, grads)
    assert params["w"].item() == -2.5


def test_too_many_skips_under_compile_raise_once_at_the_next_reading():
    mx.enable_compile()
    params = {"w": mx.zeros(1)}
    opt = of.build({"optimizer": "sgd", "nonfinite": "skip", "max_skips": 1}, params)
    state = [params, opt.state]
    step = mx.compile(partial(opt.update, params), state, state)
    for grad in (mx.nan, mx.nan, 2.0):
        step({"w": mx.array([grad])})
    with pytest.raises(of.OptFactoryError, match="max_skips"):
        of.current_lr(opt)
    assert (of.current_lr(opt), params["w"].item()) == (1, -2)


def test_a_schedule_that_leaves_its_range_raises_from_the_step():
    params, schedule = {"w": mx.zeros(1)}, {"name": "cyclic", "peak": 1.5, "up_steps": 1}
    opt = of.build({"optimizer": "adam", "schedules": {"beta1": schedule}}, params)
    opt.update(params, {"w": mx.ones(1)})
    with pytest.raises(of.OptFactoryError, match="beta1|out of its range"):
        opt.update(params, {"w": mx.ones(1)})
    assert params["w"].item() == pytest.approx(-0.001, rel=1e-4)


def test_resumes_from_its_own_files_and_from_a_copy(tmp_path):
    model = make_model()
    opt = of.build(RECIPE, model)
    opt.beta1 = 0.5
    train(model, opt, range(3))
    mx.save_safetensors(tmp_path / "opt.safetensors", dict(tree_flatten(opt.state)))
    copies, loaded = copy.deepcopy((model, opt)), copy.deepcopy(model)
    fresh = of.build(RECIPE, loaded)
    fresh.state = tree_unflatten(list(mx.load(tmp_path / "opt.safetensors").items()))
    wanted = train(model, opt, range(3, 8))
    assert (train(loaded, fresh, range(3, 8)) == wanted).all()
    assert (train(*copies, range(3, 8)) == wanted).all()
    with pytest.raises(of.OptFactoryError, match="does not fit"):
        fresh.state = of.build("sgd", model).state


def test_state_moves_to_numpy_with_the_convolutions_transposed(tmp_path):
    ours, other = make_twin("mlx", "conv"), make_twin("numpy", "conv")
    batch = ours.architecture.draw_batch()
    gradients = ours.gradients(*batch)[1]
    for name, wanted in other.gradients(*batch)[1].items():
        np.testing.assert_allclose(gradients[name], wanted, atol=1e-6)
    ours.build("adam"), other.build("adam", engine="array")
    ours.step(ours.weights())
    of.save_state(ours.optimizer, tmp_path / "state")
    of.load_state(other.optimizer, tmp_path / "state")
    other.load(ours.weights())
    ours.step(gradients), other.step(gradients)
    for name, wanted in other.weights().items():
        np.testing.assert_allclose(ours.weights()[name], wanted, atol=1e-6)


def test_a_parameter_without_a_gradient_waits_for_its_own_first_step():
    params = {"a": mx.array(1.0), "step": mx.ones(2)}
    opt = of.build("adamw", params, lr=0.1, weight_decay=0.1)
    opt.update(params, {"a": mx.array(3.0)})
    opt.update(params, {"a": mx.array(3.0), "step": None})
    assert params["step"].tolist() == [1, 1]
    opt.update(params, {"a": mx.array(3.0), "step": mx.full(2, 3.0)})
    assert params["step"].tolist() == pytest.approx([0.89, 0.89]) and params["a"].shape == ()


def test_update_counts_that_part_ways_survive_compiling_and_loading(tmp_path):
    """`state` holds no count that equals `step`, so here one joins it and must not be lost."""
    start = {"a": np.ones(2, "float32"), "b": np.ones(2, "float32")}
    params = tree_map(mx.array, start)
    ours, reference = of.build("adam", params), of.build("adam", start, engine="array")
    state = [ours.state, params]
    step = mx.compile(partial(ours.update, params), state, state)
    mx.enable_compile()

    def take(*steps):
        for index, names in enumerate(steps):
            grads = {name: np.full(2, index + 1.0, "float32") for name in names}
            reference.step(grads), step(tree_map(mx.array, grads))
        np.testing.assert_allclose(flat(params), np.concatenate([*start.values()]), atol=1e-6)

    take("ab")
    early = dict(ours.state)
    of.save_state(reference, tmp_path / "early")
    take("a", "ab")
    ours.state = early
    of.load_state(reference, tmp_path / "early")
    take("a", "ab")
    fresh = of.build("adam", params)
    fresh.state = ours.state
    assert fresh.state["batch0:step"].tolist() == [3, 2]


def test_a_nested_tree_keeps_the_parameters_that_have_no_gradient():
    params = {"layer": {"w": mx.ones(2), "b": mx.ones(2)}, "heads": [mx.ones(1), mx.ones(1)]}
    opt = of.build("sgd", params)
    opt.update(params, {"layer": {"w": mx.ones(2)}, "heads": [mx.ones(1)]})
    assert flat(params).tolist() == [0, 0, 1, 1, 0, 1]
    with pytest.raises(of.OptFactoryError, match="resized"):
        opt.apply_gradients({"heads": [mx.ones(1)]}, {"heads": [mx.ones(3)]})


def test_a_shared_layer_gets_one_update():
    layer = nn.Linear(3, 3)
    model, before = nn.Sequential(layer, layer), flat(layer.parameters())
    after = train(model, of.build({"optimizer": "sgd", "clip": {"norm": 0.01}}, model), [0])
    assert np.linalg.norm(after[: before.size] - before) == pytest.approx(0.01, rel=1e-3)


def test_bfloat16_weights_decay():
    params = {"w": mx.ones(4, mx.bfloat16)}
    opt = of.build("adamw", params, lr=1e-2, weight_decay=0.01)
    for _ in range(100):
        params = opt.apply_gradients(tree_map(mx.zeros_like, params), params)
    assert params["w"].dtype == mx.bfloat16
    assert flat(params) == pytest.approx(0.990, abs=0.002)


def test_frozen_layers_stay_and_unfreezing_is_an_error():
    model = make_model()
    model.layers[0].freeze()
    before = flat(model.layers[0].parameters())
    opt = of.build("adamw", model)
    train(model, opt, range(2))
    assert (flat(model.layers[0].parameters()) == before).all()
    model.unfreeze()
    with pytest.raises(of.OptFactoryError, match="layers.0.* was added, unfrozen, cast"):
        train(model, opt, range(1))


def test_a_copy_goes_on_with_a_layer_frozen_since_building_and_a_users_entry():
    model = make_model()
    opt = of.build(RECIPE, model)
    train(model, opt, range(2))
    model.layers[0].freeze()
    opt.state["epoch"] = mx.array(7)
    copies = pickle.loads(pickle.dumps((model, opt)))
    assert (train(*copies, range(3)) == train(model, opt, range(3))).all()
    assert copies[1].state["epoch"].item() == 7


def test_a_gradient_counts_though_its_parameter_is_left_out_when_the_window_closes():
    params = {"a": mx.zeros(1), "heads": [{"w": mx.zeros(1)}, mx.zeros(1)]}
    opt = of.build({"optimizer": {"name": "sgd", "lr": 1}, "accumulate": 2}, params)
    opt.update(params, tree_map(lambda _: mx.array([4.0]), params))
    opt.update(params, {"a": mx.array([2.0])})
    assert flat(params).tolist() == [-3, -2, -2]


def test_two_optimizers_share_a_model_in_a_multi_optimizer():
    params = {"a": mx.zeros(1), "b": mx.zeros(1)}
    recipes = [{"optimizer": {"name": "sgd", "lr": lr}, "accumulate": 2} for lr in (1, 2)]
    parts = [of.build(recipe, params) for recipe in recipes]
    opt = optimizers.MultiOptimizer(parts, [lambda name, _: name == "a"])
    for _ in range(2):
        params = opt.apply_gradients(tree_map(mx.ones_like, params), params)
    assert (params["a"].item(), params["b"].item()) == (-1, -2)


def test_flush_updates_the_module():
    model, whole = make_model(), make_model()
    opt = of.build({"optimizer": "adam", "accumulate": 4}, model)
    train(model, opt, range(1))
    of.flush(opt)
    assert (flat(model.parameters()) == train(whole, of.build("adam", whole), range(1))).all()


def test_the_readme_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(readme.partition("```python")[2].partition("```")[0], {})


def test_describes_layers():
    model = nn.Sequential(nn.Embedding(5, 4), nn.RMSNorm(4), nn.Conv1d(4, 6, 3, bias=False))
    assert [(info.name, info.kind, info.canonical_shape) for info in describe(model)] == [
        ("layers.0.weight", "embedding", (5, 4)),
        ("layers.1.weight", "norm", (4,)),
        ("layers.2.weight", "conv", (6, 4, 3)),
    ]
    assert describe(model)[1].kinds == ("norm", "rms_norm")


@pytest.mark.parametrize("target", [{}, {"w": np.ones(2)}, mx.ones(2), {"w": mx.arange(3)}])
def test_a_wrong_target_is_refused(target):
    with pytest.raises(of.OptFactoryError):
        of.build("adam", target, backend="mlx")


def test_galore_decomposes_only_when_it_is_due(monkeypatch):
    """Where it cannot branch, as under the caller's `mx.compile`, it ends on the same weights."""
    mx.random.seed(0)
    grads, calls, svd = [{"w": mx.random.normal((64, 64))} for _ in range(4)], [], mx.linalg.svd
    monkeypatch.setattr(mx.linalg, "svd", lambda *a, **k: calls.append(1) or svd(*a, **k))

    def trained():
        params = {"w": mx.zeros((64, 64))}
        opt = of.build("galore", params, rank=4, update_proj_gap=3)
        for each in grads:
            opt.update(params, each)
        return flat(params)

    branched = trained()
    assert len(calls) == 2
    monkeypatch.setattr("optfactory_mlx.run.evaluate", lambda _: False)
    np.testing.assert_allclose(trained(), branched, atol=1e-7)
