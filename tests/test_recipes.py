"""What a recipe does, on every backend, against torch.optim or arithmetic done by hand.

Keras runs on the framework that KERAS_BACKEND names: by default on JAX, then again on PyTorch.
"""

import math
import os
import subprocess
import sys
from contextlib import nullcontext

import by_hand
import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, ENGINES, on, slots_of
from safetensors import safe_open
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from trajectories import master_weights

import optfactory as of
from optfactory.recipe.schedules import Schedule

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist", "ignore:.*was skipped"
)
every_backend, every_engine = on(BACKENDS), on(ENGINES)
eager, traced = on(BACKENDS, "pytorch", "chainer", "numpy"), on(BACKENDS, "jax", "keras", "mlx")

SHAPES = {
    "embed.w": (5, 3),
    "encoder.w": (4, 3),
    "encoder.b": (4,),
    "head.kernel": (2, 4),
    "head.b": (2,),
}
# A traced backend packs these sixteen, in one row or two with zeros after.
PACKED = SHAPES | {f"small.w{i:02}": (7, 5) if i % 2 else (1, 2) for i in range(16)}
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
PAIRED = WHOLE | {"clip": {"norm": 1.0}, "accumulate": 2}
CLIPS = [
    ({"norm": 1.0}, lambda ps: clip_grad_norm_(ps, 1.0)),
    ({"norm": 0.5, "p": "inf"}, lambda ps: clip_grad_norm_(ps, 0.5, math.inf)),
    ({"norm": 1.0, "p": 3}, lambda ps: clip_grad_norm_(ps, 1.0, 3)),
    ({"tensor_norm": 1.0}, lambda ps: [clip_grad_norm_(p, 1.0) for p in ps]),
    ({"value": 0.3}, lambda ps: clip_grad_value_(ps, 0.3)),
]


def batches(count, shapes, dtype):
    return [draw(shapes, seed + 1, dtype) for seed in range(count)]


def factor(t):
    return (t + 1) / 3 if t < 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * min(t - 3, 7) / 7))


def pytorch_loop(weights, windows, clip=CLIPS[0][1]):
    """WHOLE with torch.optim in float64, given each update's micro-batches."""
    p = {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}
    groups = [
        {"params": [p[name] for name in p if name.startswith(("head.kernel", "small"))]},
        {"params": [p["encoder.w"]], "lr": 0.003},
        {"params": [p["encoder.b"]], "lr": 0.003, "weight_decay": 0},
    ]
    peers = [
        torch.optim.AdamW(groups, lr=0.03, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.SGD([p["head.b"]], lr=0.03, momentum=0.9),
    ]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(peer, factor) for peer in peers]
    for window in windows:
        for name, param in p.items():
            given = [torch.tensor(grads[name]).double() for grads in window if name in grads]
            param.grad = sum(given) / len(window) if given else None
        clip([param for name, param in p.items() if name != "embed.w"])
        for stepper in (*peers, *schedulers):
            stepper.step()
    return {name: param.numpy() for name, param in p.items()}


def trained_norm(grads):
    return math.sqrt(sum((g**2).sum() for name, g in grads.items() if name != "embed.w"))


@every_backend
@pytest.mark.parametrize("rule", by_hand.OPTIONS)
def test_a_thousand_float32_steps_match_float64(backend, rule):
    # Lion flips a sign where its blend is within rounding of 0. This stream has no such tie.
    shapes = {"conv.kernel": (2, 3, 2, 5)}
    weights, stream = draw(shapes, 0, "float32", 0.1), batches(1000, shapes, "float32")
    driver = backend({"optimizer": {"name": rule, **by_hand.OPTIONS[rule]}}, weights)
    driver.run(stream)
    moved, first, *grads = (
        backend.as_torch(arrays)["conv.kernel"] for arrays in (driver.weights(), weights, *stream)
    )
    np.testing.assert_allclose(moved, by_hand.trained(rule, first, grads), 0, 1e-5)


@every_engine
@pytest.mark.parametrize(("clip", "clip_by_hand"), CLIPS)
def test_a_whole_recipe_equals_a_pytorch_loop(backend, clip, clip_by_hand):
    weights, stream = draw(SHAPES, 0, backend.dtype), batches(51, SHAPES, backend.dtype)
    windows = [stream[start : start + 4] for start in range(0, 51, 4)]
    driver = backend(WHOLE | {"clip": clip}, weights)
    for update, window in enumerate(windows):
        assert driver.read(of.current_lr) == pytest.approx(0.03 * factor(update))
        for grads in window:
            driver.step(grads)
    driver.flush()
    backend.assert_close(driver.weights(), pytorch_loop(weights, windows, clip_by_hand))
    assert np.array_equal(driver.weights()["embed.w"], weights["embed.w"])
    assert "embed.w" not in slots_of(driver)


@every_engine
def test_missing_and_spoilt_gradients_in_a_whole_recipe(backend):
    weights, stream = draw(PACKED, 0, backend.dtype), batches(11, PACKED, backend.dtype)
    for index in (0, 1, 2, 6, 7):
        del stream[index]["small.w03"], stream[index]["head.kernel"]
    stream[4]["small.w00"][0] = np.nan
    stream[8]["embed.w"][0] = np.inf
    driver = backend(PAIRED, weights)
    for index, grads in enumerate(stream):
        before = driver.weights()
        driver.step(grads)
        if index % 2 == 0 or index == 5:
            assert_same(driver.weights(), before)
    assert driver.read(of.current_lr) == pytest.approx(0.03 * factor(4))
    driver.flush()
    driver.flush()
    windows = [stream[start : start + 2] for start in (0, 2, 6, 8, 10)]
    backend.assert_close(driver.weights(), pytorch_loop(weights, windows))
    assert driver.read(of.grad_norm) == pytest.approx(trained_norm(stream[10]))
    slots = slots_of(driver)
    assert [slots[k]["step"] for k in ("small.w03", "head.kernel", "small.w04")] == [3, 3, 5]


@every_backend
def test_state_moves_to_numpy_and_back_in_an_open_window(backend, tmp_path):
    weights, stream = draw(PACKED, 0, backend.dtype), batches(8, PACKED, backend.dtype)
    driver, path = backend(PAIRED, weights), tmp_path / "state"
    driver.run(stream[:3])
    driver.read(of.save_state, path)
    arrays = {name: array.copy() for name, array in backend.as_torch(driver.weights()).items()}
    opt = of.build(PAIRED, arrays, engine="array")
    of.load_state(opt, path)
    for grads in stream[3:5]:
        opt.step(backend.as_torch(grads))
    of.save_state(opt, path)
    driver = backend(PAIRED, backend.as_torch(arrays))
    driver.write(of.load_state, path)
    driver.run(stream[5:])
    windows = [stream[start : start + 2] for start in range(0, 8, 2)]
    backend.assert_close(driver.weights(), pytorch_loop(weights, windows))


@every_engine
@pytest.mark.parametrize(
    ("clip", "norm", "expected"),
    [
        ({"norm": 1.0}, 5, [0.6, -0.8]),
        ({"norm": 2.0, "p": "inf"}, 4, [1.5, -2.0]),
        ({"norm": 1.4, "p": 1}, 7, [0.6, -0.8]),
        ({"tensor_norm": 3.5}, 5, [3.0, -3.5]),
        ({"value": 3.5}, 5, [3.0, -3.5]),
    ],
)
def test_clipping_spans_groups_with_empty_and_scalar_tensors(backend, clip, norm, expected):
    grads = {"m.a": backend.array(3), "m.b": backend.array(-4).reshape(()), "m.c": backend.array()}
    recipe = {"optimizer": "sgd", "groups": [{"match": "m.a", "momentum": 0.5}], "clip": clip}
    driver = backend(recipe, {name: np.zeros_like(grad) for name, grad in grads.items()})
    driver.run([grads | {"m.a": backend.array(np.nan)}, grads])
    moved = driver.weights()
    assert [-moved["m.a"][0], -moved["m.b"]] == pytest.approx(expected, rel=1e-6)
    assert driver.read(of.grad_norm) == norm


@every_engine
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_non_finite_window_is_skipped_whole(backend, accumulate):
    recipe = WHOLE | {"clip": 1, "accumulate": accumulate, "max_skips": 2}
    weights = draw(SHAPES, 0, backend.dtype)
    spoiled, clean = backend(recipe, weights), backend(recipe, weights)

    def spoil(bad):
        spoiled.step(draw(SHAPES, 99, backend.dtype) | {"head.b": backend.array(0, bad)})
        for _ in range(accumulate - 1):
            spoiled.step(draw(SHAPES, 98, backend.dtype))

    for bad in (math.nan, -math.inf, math.nan):
        warns = pytest.warns(of.OptFactoryWarning, match="'head.b' is not finite")
        with nullcontext() if backend.traced else warns:
            spoil(bad)
        for grads in batches(accumulate, SHAPES, backend.dtype):
            spoiled.step(grads)
            clean.step(grads)
    spoil(math.nan)
    spoil(-math.inf)
    assert spoiled.read(of.current_lr) == clean.read(of.current_lr)
    with pytest.raises(of.OptFactoryError, match="3.* in a row.*max_skips"):
        spoil(math.nan)
        spoiled.read(of.current_lr)  # A compiled step leaves the raising to a reading.
    assert_same(spoiled.weights(), clean.weights())


@every_backend
def test_a_good_update_hides_no_long_run_of_skips_and_is_not_lost(backend, tmp_path):
    recipe = {"optimizer": "sgd", "nonfinite": "skip", "max_skips": 1, "accumulate": 2}
    driver, errors = backend(recipe, {"m.w": backend.array(0)}), []
    for window in ([np.nan, 1], [1, np.nan], [1, 3], []):
        try:
            stream = [{"m.w": backend.array(grad)} for grad in window]
            driver.run(stream) if stream else driver.read(of.current_lr)
        except of.OptFactoryError as error:
            errors.append(str(error))
    assert len(errors) == 1 and "max_skips" in errors[0]
    assert driver.weights()["m.w"] == -2
    driver.read(of.save_state, tmp_path / "state")
    driver.write(of.load_state, tmp_path / "state")
    assert driver.read(of.current_lr) == 1


@every_backend
def test_a_state_file_names_its_backend(backend, tmp_path):
    driver = backend({"optimizer": "sgd"}, {"w": backend.array(0)})
    driver.read(of.save_state, tmp_path / "state")
    with safe_open(tmp_path / "state", "numpy") as file:
        assert file.metadata()["framework"] == backend.name.replace("mlx", "optfactory_mlx")


@every_backend
@pytest.mark.parametrize("accumulate", [1, 2])
def test_allow_is_the_default(backend, accumulate):
    driver = backend({"optimizer": "sgd", "accumulate": accumulate}, {"w": backend.array(0)})
    driver.run([{"w": backend.array(math.nan)}] * accumulate)
    assert np.isnan(driver.weights()["w"])


@on(BACKENDS, "pytorch", "chainer", "numpy", "jax", "mlx")
def test_allow_goes_on_from_a_window_that_holds_nan(backend, tmp_path):
    driver = backend({"optimizer": "sgd", "accumulate": 2}, {"w": backend.array(0)})
    driver.step({"w": backend.array(math.nan)})
    driver.read(of.save_state, tmp_path / "state")
    driver.write(of.load_state, tmp_path / "state")
    driver.step({"w": backend.array(1)})
    assert np.isnan(driver.weights()["w"])


@eager
@pytest.mark.parametrize("accumulate", [1, 2])
def test_raise_stops_at_the_micro_batch(backend, accumulate):
    recipe = {"optimizer": "sgd", "accumulate": accumulate, "nonfinite": "raise"}
    driver = backend(recipe, {"w": np.zeros(1)})
    with pytest.raises(of.OptFactoryError, match="not finite"):
        driver.step({"w": np.array([math.nan])})
    driver.run([{"w": np.ones(1)}] * accumulate)
    assert driver.weights()["w"] == -1


@traced
def test_what_cannot_be_traced_is_refused(backend):
    weights = {"m.w": np.float32([1])}
    with pytest.raises(of.OptFactoryError, match="nonfinite: A compiled update cannot raise"):
        backend({"optimizer": "sgd", "nonfinite": "raise"}, weights)
    with pytest.raises(of.OptFactoryError, match="profiler|TensorFlow"):
        of.add_observer(backend("sgd", weights).opt, "time")
    with pytest.raises(of.OptFactoryError, match=r"'m.w' has shape \(2,\), not \(1,\)"):
        backend("sgd", weights).step({"m.w": np.float32([1, 2])})


@every_engine
def test_a_gradient_missing_from_some_micro_batches_counts_as_zero(backend):
    recipe = {"optimizer": {"name": "sgd", "weight_decay": 0.5}, "accumulate": 2}
    driver = backend(recipe, {name: backend.array(1) for name in "abc"})
    for grads in ({"a": 1}, {"b": 4}, {"a": 1}):
        driver.step({name: backend.array(grad) for name, grad in grads.items()})
    # Keras refuses a step with no gradient at all.
    driver.step({"a": backend.array(0)} if backend.name == "keras" else {})
    backend.assert_close(driver.weights(), {"a": [-0.5], "b": [-1.5], "c": [1.0]})


@every_backend
def test_sixteen_bit_weights_keep_what_rounding_loses(backend):
    spec = {"optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.01}}
    dtype = "float16" if backend.name in ("numpy", "chainer") else "bfloat16"
    driver = backend(spec, {"m.w": np.ones(2, "float32")}, dtype)
    driver.run([{"m.w": np.zeros(2, "float32")}] * 1000)
    weight, slots = driver.weights()["m.w"], slots_of(driver)["m.w"]
    assert slots["exp_avg"].dtype == "float32"
    assert weight == pytest.approx(0.99, abs=2e-3)
    assert master_weights(weight, slots["compensation"], dtype) == pytest.approx(0.99005, abs=2e-5)


@every_backend
def test_a_second_owner_of_the_rate_is_an_error(backend):
    driver = backend(WHOLE, draw(SHAPES, 0, backend.dtype))
    message = "schedule.*other code" if backend.traced else "schedule 'cosine'.*trainer's scheduler"
    with pytest.raises(of.OptFactoryError, match=message):
        if backend.name == "pytorch":
            torch.optim.lr_scheduler.ConstantLR(driver.opt, 0.5)
        elif backend.name == "jax":
            driver.state.hyperparams["lr"] = np.float32(0.5)
            driver.read(of.current_lr)
        else:
            driver.opt.lr = 0.5
        driver.step(draw(SHAPES, 1, backend.dtype))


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
    ones = {"a": backend.array(1), "b": backend.array(1)}
    driver = backend(recipe, ones)
    driver.run([ones] * 6)
    weights, buffers = {"a": 1.0, "b": 1.0}, {"a": 0.0, "b": 0.0}
    for t in range(6):
        for name, lr, decay in (("a", 0.1, min(t, 2) * 0.1), ("b", 0.3, 0)):
            buffers[name] = min(t, 4) * 0.2 * buffers[name] + 1 + decay * weights[name]
            weights[name] -= lr * 0.5**t * buffers[name]
    backend.assert_close(driver.weights(), {name: [value] for name, value in weights.items()})


RISING = {"name": "linear", "final_value": 1.5, "total_steps": 100}


@every_backend
@pytest.mark.parametrize(
    "schedule", [RISING, {"name": "sequence", "phases": [{"name": "constant", "steps": 9}, RISING]}]
)
def test_a_schedule_that_will_leave_its_range_is_refused_when_built(backend, schedule):
    with pytest.raises(of.OptFactoryError, match=r"beta2.*< 1, got 1\.\d+ at update"):
        backend({"optimizer": "adam", "schedules": {"beta2": schedule}}, {"w": backend.array(0)})


@every_backend
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "cyclic", "peak": 1.0, "up_steps": 1},
        {"name": "cyclic", "peak": 1.5, "up_steps": 1},
    ],
)
def test_a_schedule_that_leaves_its_range_later_changes_no_weight(backend, schedule, accumulate):
    recipe = {"optimizer": "adam", "schedules": {"beta1": schedule}, "accumulate": accumulate}
    driver, window = (
        backend(recipe, {"w": backend.array(0)}),
        [{"w": backend.array(1)}] * accumulate,
    )
    driver.run(window)
    with pytest.raises(of.OptFactoryError, match=r"beta1.*< 1"):
        driver.run(window * 2)
        driver.read(of.current_lr)
    assert driver.weights()["w"] == pytest.approx([-0.001])


@every_backend
def test_a_schedule_may_divide_by_zero_on_the_side_not_taken(backend):
    def value(xp, t, base, o):
        unused = xp.where(t > 9, 10.0 ** (400 + t) + xp.sqrt((t - 9) ** 0.5) + 1 / (base - 1), 0.0)
        return xp.where(t > 1, base / xp.log(t) / t, base) + unused

    of.register("odd", Schedule(value=value, options={}))
    driver = backend({"optimizer": "sgd", "schedule": "odd"}, {"w": backend.array(0)})
    driver.run([{"w": backend.array(1)}] * 3)
    backend.assert_close(driver.weights(), {"w": [-2 - 0.5 / math.log(2)]})


@every_engine
@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({"norm": 5.0}, [3, 4]),
        ({"norm": 91 ** (1 / 3), "p": 3}, [3, 4]),
        ({"tensor_norm": 2.0}, [2, 2]),
        ({"value": 2.0}, [2, 2]),
    ],
)
def test_gradients_whose_squares_overflow_float32_are_clipped(backend, clip, expected):
    zeros = {name: np.float32([0]) for name in "ab"}
    driver = backend({"optimizer": "sgd", "clip": clip}, zeros)
    driver.step({"a": np.float32([3e25]), "b": np.float32([4e25])})
    if backend.name == "mlx":
        assert not any(weight.any() for weight in driver.weights().values())  # It is skipped.
        return
    assert [-driver.weights()[name][0] for name in "ab"] == pytest.approx(expected, rel=1e-5)
    assert driver.read(of.grad_norm) == pytest.approx(np.linalg.norm([3, 4], clip.get("p")) * 1e25)


@traced
@pytest.mark.parametrize("schedule", [None, {"name": "constant"}])
def test_saved_rates_that_the_recipe_cannot_give_are_refused(backend, schedule, tmp_path):
    recipe, path = {"optimizer": "sgd", "schedule": schedule}, tmp_path / "state"
    groups = [
        {"params": [(name, torch.zeros(1, requires_grad=True))], "lr": lr}
        for name, lr in (("a", 1.0), ("b", 0.01))
    ]
    of.save_state(of.build(recipe, groups), path)
    driver = backend(recipe, {name: np.float32([0]) for name in "ab"})
    with pytest.raises(of.OptFactoryError, match="'b' was saved with lr=0.01"):
        driver.write(of.load_state, path)
    assert driver.read(of.current_lr) == 1


@every_backend
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"layers": ["*#*"]}, [1, 0.25, 0.5, 1, 1]),
        ({"layers": ["embed", "blocks.#.*", "head"]}, [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]),
        ({"layers": ["*#*"], "exclude": "*.10.*", "lr_scale": 2}, [2, 1, 2, 1, 2]),
    ],
)
def test_layer_decay(backend, entry, expected):
    names = ("embed", "blocks.0.fc1", "blocks.2.fc2", "blocks.10.fc1", "head")
    recipe = {"optimizer": "sgd", "groups": [{"layer_decay": 0.5, **entry}]}
    driver = backend(recipe, {name: backend.array(0) for name in names})
    driver.step({name: backend.array(1) for name in names})
    assert [-driver.weights()[name][0] for name in names] == expected


@every_backend
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "encodr.*", "lr": 1}], r"groups\[0\].*matches no parameter.*'encoder\."),
        ([{"match": "x", "frozen": True}], "matches no parameter"),
        (
            [{"match": "head.b", "optimizer": "sgd"}, {"match": "head.b", "eps": 1}],
            r"groups\[1\].eps",
        ),
    ],
)
def test_an_entry_without_effect_is_an_error(backend, groups, message):
    with pytest.raises(of.OptFactoryError, match=message):
        backend({"optimizer": "adam", "groups": groups}, draw(SHAPES, 0, backend.dtype))


@every_engine
def test_observers_see_each_update_and_change_nothing(backend):
    weights, grads = draw(SHAPES, 0, backend.dtype), draw(SHAPES, 1, backend.dtype)
    watched, plain = backend(WHOLE, weights), backend(WHOLE, weights)
    if getattr(watched, "platform", None) == "tensorflow":
        with pytest.raises(of.OptFactoryError, match="cannot call observers"):
            of.add_observer(watched.opt, "count")
        return
    names = ["count", "grad_norm", "lr"] + ([] if backend.traced else ["time"])
    count, norm, rate, *timers = (of.add_observer(watched.opt, name) for name in names)
    for index in range(12):
        if index == 8:
            of.remove_observer(watched.opt, count)
        for driver in (watched, plain):
            driver.step(grads)
        if "jax" in sys.modules:
            sys.modules["jax"].effects_barrier()
    assert_same(watched.weights(), plain.weights())
    assert count.count == 2
    assert all(time.count == 3 and time.average_time() > 0 for time in timers)
    assert rate.values == pytest.approx([0.01, 0.02, 0.03])
    assert norm.values == pytest.approx([trained_norm(grads)] * 3)
    assert of.observers(watched.opt) == [norm, rate, *timers]
    with pytest.raises(of.OptFactoryError, match="not attached"):
        of.remove_observer(watched.opt, count)


@every_backend
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateau_equals_pytorchs(backend, mode, threshold_mode):
    options = {"mode": mode, "threshold_mode": threshold_mode, "threshold": 0.05}
    options |= {"factor": 0.5, "patience": 1, "cooldown": 2, "min_lr": 0.01}
    recipe = {"optimizer": "sgd", "schedule": {"name": "plateau", **options}}
    driver = backend(recipe, {"w": backend.array(0)})
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(
        torch.optim.SGD([torch.zeros(1)], lr=1), **options
    )
    metrics = 3 + np.random.default_rng(0).standard_normal(40).cumsum() / 9
    for metric in [*metrics.astype(backend.dtype), math.nan]:
        driver.write(of.report_metric, metric)
        peer.step(metric)
        assert driver.read(of.current_lr) == pytest.approx(peer.get_last_lr()[0])
    assert driver.read(of.current_lr) < 0.1
    driver.step({"w": backend.array(1)})
    assert driver.weights()["w"] == pytest.approx([-peer.get_last_lr()[0]])
    with pytest.raises(of.OptFactoryError, match="one number"):
        driver.write(of.report_metric, [1.0, 2.0])


@on(ENGINES, "numpy-fused", "numpy-array")
def test_a_scipy_sparse_gradient_gives_the_dense_result(backend):
    from scipy.sparse import csr_matrix

    driver = backend("sgd", {"w": np.zeros((4, 1))})
    driver.step({"w": csr_matrix((np.ones(3), ([1, 1, 3], [0, 0, 0])))})
    assert driver.weights()["w"].ravel().tolist() == [0, -2, 0, -1]


@every_backend
def test_a_later_entrys_optimizer_wins_only_where_it_states_a_value(backend):
    groups = [{"lr": 0.5, "weight_decay": 1}, {"optimizer": {"name": "sgd", "weight_decay": 0}}]
    recipe = of.load_recipe({"optimizer": "adam", "groups": groups})
    driver = backend(of.load_recipe(recipe.to_dict()), {"w": backend.array(1)})
    driver.step({"w": backend.array(1)})
    assert_close(driver.weights(), {"w": [0.5]})


if os.environ["KERAS_BACKEND"] == "jax":

    def test_keras_on_pytorch():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        environment = os.environ | {"KERAS_BACKEND": "torch"}
        subprocess.run([*command, "-k", "keras"], env=environment, check=True)


@every_backend
@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_tiny_eps_does_not_magnify_a_square_that_underflows(backend, name):
    recipe = {"optimizer": {"name": name, "lr": 0.1, "eps": 1e-30}}
    driver = backend(recipe, {"w": np.zeros(2, "float32")})
    driver.step({"w": np.float32([1e-18, 1e-3])})
    small, ordinary = driver.weights()["w"]
    assert ordinary == pytest.approx(-0.1 if name == "adam" else -1, rel=1e-5)
    flushes = backend.name in ("jax", "keras")
    assert 0.29 < small / ordinary < 1.01 if flushes else small == pytest.approx(ordinary, rel=1e-3)


@every_backend
def test_a_schedule_that_ends_on_an_open_bound_is_refused(backend):
    schedules = {"beta2": {"name": "linear", "final_value": 1.0, "total_steps": 4}}
    with pytest.raises(of.OptFactoryError, match="got 1 at update 4"):
        backend({"optimizer": "adam", "schedules": schedules}, {"w": backend.array(1)})


@on(BACKENDS, "keras", "mlx")
@pytest.mark.parametrize("rate", [-1.0, math.nan])
def test_a_written_rate_that_is_out_of_range_is_refused(backend, rate):
    driver = backend("sgd", {"w": backend.array(1)})
    if backend.name == "mlx":
        rate = sys.modules["mlx.core"].array(rate)
    with pytest.raises(of.OptFactoryError, match="Expected a number >= 0"):
        driver.opt.learning_rate = rate
