"""Whole recipes on the eager backends, against loops written with torch.optim."""

import math
import warnings

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw
from eager import BACKENDS, ENGINES, Driver
from scipy.sparse import csr_matrix

import optfactory as of

SHAPES = {
    "embed.w": (5, 3),
    "encoder.w": (4, 3),
    "encoder.b": (4,),
    "head.w": (2, 4),
    "head.b": (2,),
}
WHOLE = {
    "optimizer": {"name": "adamw", "lr": 0.03, "betas": [0.9, 0.95], "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup_steps": 3, "total_steps": 10, "min_lr": 0.003},
    "groups": [
        {"max_ndim": 1, "weight_decay": 0},
        {"match": "encoder.*", "lr_scale": 0.1},
        {"match": "embed.*", "frozen": True},
        {"regex": r"d\.b$", "optimizer": {"name": "sgd", "momentum": 0.9}},
    ],
    "accumulate": 4,
}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_engine = pytest.mark.parametrize("engine", ENGINES)
CLIPS = [
    ({"norm": 1.0}, lambda ps: torch.nn.utils.clip_grad_norm_(ps, 1.0)),
    ({"norm": 0.5, "p": "inf"}, lambda ps: torch.nn.utils.clip_grad_norm_(ps, 0.5, math.inf)),
    ({"norm": 1.0, "p": 3}, lambda ps: torch.nn.utils.clip_grad_norm_(ps, 1.0, 3)),
    ({"tensor_norm": 1.0}, lambda ps: [torch.nn.utils.clip_grad_norm_(p, 1.0) for p in ps]),
    ({"value": 0.3}, lambda ps: torch.nn.utils.clip_grad_value_(ps, 0.3)),
]


@every_backend
@every_engine
@pytest.mark.parametrize(("clip", "clip_by_hand"), CLIPS)
def test_a_whole_recipe_equals_a_pytorch_loop(backend, engine, clip, clip_by_hand):
    driver = Driver(backend, WHOLE | {"clip": clip}, draw(SHAPES, 0), engine=engine)
    p = {name: torch.tensor(values) for name, values in draw(SHAPES, 0).items()}
    groups = [
        {"params": [p["head.w"]]},
        {"params": [p["encoder.w"]], "lr": 0.003},
        {"params": [p["encoder.b"]], "lr": 0.003, "weight_decay": 0},
    ]
    peers = [
        torch.optim.AdamW(groups, lr=0.03, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.SGD([p["head.b"]], lr=0.03, momentum=0.9),
    ]

    def factor(t):
        return (t + 1) / 3 if t < 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * min(t - 3, 7) / 7))

    schedulers = [torch.optim.lr_scheduler.LambdaLR(peer, factor) for peer in peers]
    for update in range(13):
        assert of.current_lr(driver.opt) == pytest.approx(0.03 * factor(update))
        window = [draw(SHAPES, 1 + 4 * update + micro) for micro in range(4 if update < 12 else 3)]
        for grads in window:
            driver.step(grads)
        of.flush(driver.opt)
        for name, param in p.items():
            param.grad = torch.tensor(np.mean([grads[name] for grads in window], axis=0))
        clip_by_hand([param for name, param in p.items() if name != "embed.w"])
        for stepper in (*peers, *schedulers):
            stepper.step()
    assert_close(driver.weights(), {name: param.numpy() for name, param in p.items()})
    assert (driver.weights()["embed.w"] == draw(SHAPES, 0)["embed.w"]).all()
    assert "embed.w" not in driver.opt.optfactory_run.snapshot(None).slots


@every_backend
@every_engine
def test_the_norm_spans_groups(backend, engine):
    recipe = {"optimizer": "sgd", "groups": [{"match": "a", "momentum": 0.5}], "clip": {"norm": 1}}
    driver = Driver(backend, recipe, {"a": np.zeros(1), "b": np.zeros(1)}, engine=engine)
    driver.step({"a": np.array([3.0]), "b": np.array([4.0])})
    assert_close(driver.weights(), {"a": [-0.6], "b": [-0.8]}, rtol=1e-6)
    assert of.grad_norm(driver.opt) == 5


@every_backend
@every_engine
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_non_finite_window_is_skipped_whole(backend, engine, accumulate, bad):
    recipe = WHOLE | {"clip": 1, "accumulate": accumulate, "max_skips": 2}
    spoiled, clean = (Driver(backend, recipe, draw(SHAPES, 0), engine=engine) for _ in range(2))

    def spoil():
        spoiled.step(draw(SHAPES, 99) | {"head.b": np.array([0, bad])})
        for _ in range(accumulate - 1):
            spoiled.step(draw(SHAPES, 98))

    for seed in range(3 * accumulate):
        if seed % accumulate == 0:
            with pytest.warns(of.OptFactoryWarning, match="'head.b' is not finite"):
                spoil()
        for driver in (spoiled, clean):
            driver.step(draw(SHAPES, seed))
    with warnings.catch_warnings(action="ignore"):
        spoil()
        spoil()
        with pytest.raises(of.OptFactoryError, match="max_skips"):
            spoil()
    assert_same(spoiled.weights(), clean.weights())
    assert of.current_lr(spoiled.opt) == of.current_lr(clean.opt)


@every_backend
@pytest.mark.parametrize("accumulate", [1, 2])
def test_raise_stops_at_the_micro_batch_and_allow_is_the_default(backend, accumulate):
    weights, grads = {"w": np.zeros(1)}, {"w": np.array([math.nan])}
    recipe = {"optimizer": "sgd", "accumulate": accumulate}
    strict, lax = (
        Driver(backend, recipe | {"nonfinite": "raise"}, weights),
        Driver(backend, recipe, weights),
    )
    with pytest.raises(of.OptFactoryError, match="not finite"):
        strict.step(grads)
    for _ in range(accumulate):
        lax.step(grads)
        strict.step({"w": np.ones(1)})
    assert strict.weights()["w"] == -1
    assert np.isnan(lax.weights()["w"])


@every_backend
@every_engine
def test_a_gradient_missing_from_some_micro_batches_counts_as_zero(backend, engine):
    recipe = {"optimizer": {"name": "sgd", "weight_decay": 0.5}, "accumulate": 2}
    driver = Driver(backend, recipe, {name: np.ones(1) for name in "abc"}, engine=engine)
    for grads in ({"a": np.ones(1)}, {"b": np.full(1, 4.0)}, {"a": np.ones(1)}, {}):
        driver.step(grads)
    assert_close(driver.weights(), {"a": [-0.5], "b": [-1.5], "c": [1.0]})


@every_backend
def test_a_second_owner_of_the_rate_is_an_error(backend):
    driver = Driver(backend, WHOLE, draw(SHAPES, 0))
    if backend == "pytorch":
        torch.optim.lr_scheduler.ConstantLR(driver.opt, 0.5)
    else:
        driver.opt.lr = 0.5
    with pytest.raises(of.OptFactoryError, match="schedule 'cosine'.*trainer's scheduler"):
        driver.step(draw(SHAPES, 1))


@every_backend
def test_any_number_can_be_scheduled_and_a_groups_own_value_stays(backend):
    recipe = {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0},
        "schedule": {"name": "exponential", "gamma": 0.5},
        "schedules": {
            "momentum": {"name": "linear", "total_steps": 4, "final_value": 0.8},
            "wd": {"name": "linear", "total_steps": 2, "final_value": 0.2},
        },
        "groups": [{"match": "b", "weight_decay": 0, "lr": 0.3}],
    }
    driver = Driver(backend, recipe, {"a": np.ones(1), "b": np.ones(1)})
    weights, buffers = {"a": 1.0, "b": 1.0}, {"a": 0.0, "b": 0.0}
    for t in range(6):
        driver.step({"a": np.ones(1), "b": np.ones(1)})
        for name, lr, decay in (("a", 0.1, min(t, 2) * 0.1), ("b", 0.3, 0)):
            buffers[name] = min(t, 4) * 0.2 * buffers[name] + 1 + decay * weights[name]
            weights[name] -= lr * 0.5**t * buffers[name]
    assert_close(driver.weights(), {name: [value] for name, value in weights.items()})


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({}, [1, 0.25, 0.5, 1, 1]),
        ({"layers": ["embed", "blocks.#.*", "head"]}, [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]),
        ({"exclude": "*.10.*", "lr_scale": 2}, [2, 1, 2, 1, 2]),
    ],
)
def test_layer_decay(entry, expected):
    params = {
        name: np.zeros(1)
        for name in ("embed", "blocks.0.fc1", "blocks.2.fc2", "blocks.10.fc1", "head")
    }
    opt = of.build({"optimizer": "sgd", "groups": [{"layer_decay": 0.5, **entry}]}, params)
    opt.step({name: np.ones(1) for name in params})
    assert [-values[0] for values in params.values()] == expected


@every_backend
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "encodr.*", "lr": 1}], r"groups\[0\].*matches no parameter.*'encoder\."),
        (
            [{"match": "head.b", "optimizer": "sgd"}, {"match": "head.b", "eps": 1}],
            r"groups\[1\].eps",
        ),
    ],
)
def test_an_entry_without_effect_is_an_error(backend, groups, message):
    with pytest.raises(of.OptFactoryError, match=message):
        Driver(backend, {"optimizer": "adam", "groups": groups}, draw(SHAPES, 0))


@every_backend
@every_engine
def test_observers_see_each_update_and_change_nothing(backend, engine):
    watched, plain = (Driver(backend, WHOLE, draw(SHAPES, 0), engine=engine) for _ in range(2))
    count, time, norm, rate = (
        of.add_observer(watched.opt, n) for n in ("count", "time", "grad_norm", "lr")
    )
    for seed in range(12):
        if seed == 8:
            of.remove_observer(watched.opt, count)
        for driver in (watched, plain):
            driver.step(draw(SHAPES, 1))
    assert_same(watched.weights(), plain.weights())
    assert (count.count, time.count) == (2, 3)
    assert time.average_time() > 0
    assert rate.values == pytest.approx([0.01, 0.02, 0.03])
    trained = np.concatenate(
        [g.ravel() for name, g in draw(SHAPES, 1).items() if name != "embed.w"]
    )
    assert norm.values == pytest.approx([np.linalg.norm(trained)] * 3)
    assert of.observers(watched.opt) == [time, norm, rate]
    with pytest.raises(of.OptFactoryError, match="not attached"):
        of.remove_observer(watched.opt, count)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateau_equals_pytorchs(backend, mode, threshold_mode):
    options = {"mode": mode, "threshold_mode": threshold_mode, "threshold": 0.05}
    options |= {"factor": 0.5, "patience": 1, "cooldown": 2, "min_lr": 0.01}
    recipe = {"optimizer": "sgd", "schedule": {"name": "plateau", **options}}
    opt = Driver(backend, recipe, {"w": np.zeros(1)}).opt
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(
        torch.optim.SGD([torch.zeros(1)], lr=1), **options
    )
    for metric in [*(3 + np.random.default_rng(0).standard_normal(40).cumsum() / 9), math.nan]:
        of.report_metric(opt, metric)
        peer.step(metric)
        assert of.current_lr(opt) == pytest.approx(peer.get_last_lr()[0])
    assert of.current_lr(opt) < 0.1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_schedule_that_leaves_its_range_is_refused(backend):
    schedule = {"name": "linear", "final_value": 1.0, "total_steps": 1}
    recipe = {"optimizer": "adam", "schedules": {"beta1": schedule}}
    driver = Driver(backend, recipe, {"w": np.zeros(2)})
    driver.step({"w": np.ones(2)})
    before = driver.weights()
    with pytest.raises(of.OptFactoryError, match=r"beta1.*< 1"):
        driver.step({"w": np.ones(2)})
    assert_same(driver.weights(), before)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_scipy_sparse_gradient_gives_the_dense_result(engine):
    driver = Driver("numpy", "sgd", {"w": np.zeros((4, 1))}, engine=engine)
    driver.step({"w": csr_matrix((np.ones(3), ([1, 1, 3], [0, 0, 0])))})
    assert driver.weights()["w"].ravel().tolist() == [0, -2, 0, -1]


def test_a_later_entrys_optimizer_wins_only_where_it_states_a_value():
    groups = [{"lr": 0.5, "weight_decay": 1}, {"optimizer": {"name": "sgd", "weight_decay": 0}}]
    recipe, params = of.load_recipe({"optimizer": "adam", "groups": groups}), {"w": np.ones(1)}
    of.build(of.load_recipe(recipe.to_dict()), params).step({"w": np.ones(1)})
    assert params["w"][0] == 0.5
