"""16-bit weights, and state stored as bfloat16 or int8."""

import copy
import io
import json

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from trajectories import error, master_weights, problem, run_torch

import optfactory
from optfactory import registry
from optfactory.options import Number
from optfactory.rules import Rule, Slot

ENGINES = ["fused", "array"]
CODES = ["bfloat16", "int8"]
ELEMENTWISE = [
    name for name in registry.names("optimizers") if registry.find("optimizers", name).elementwise
]


class Model:
    """Weights on an eager backend, with their optimizer."""

    def __init__(self, backend, weights, spec="adamw", **options):
        self.backend = backend
        if backend == "pytorch":
            self.params = [torch.nn.Parameter(as_tensor(w)) for w in weights]
            target = [(f"p{index}", param) for index, param in enumerate(self.params)]
        elif backend == "chainer":
            from optfactory.backends import chainer as _  # noqa: F401, I001
            import chainer

            target, self.params = chainer.Link(), [chainer.Parameter(w.copy()) for w in weights]
            with target.init_scope():
                for index, param in enumerate(self.params):
                    setattr(target, f"p{index}", param)
        else:
            self.params = [w.copy("K") for w in weights]
            target = {f"p{index}": param for index, param in enumerate(self.params)}
        self.optimizer = optfactory.build(spec, target, **options)

    def train(self, grads):
        for each in grads:
            if self.backend == "numpy":
                self.optimizer.step({f"p{index}": grad for index, grad in enumerate(each)})
                continue
            for param, grad in zip(self.params, each, strict=True):
                param.grad = as_tensor(grad) if self.backend == "pytorch" else grad.copy()
            self.optimizer.step() if self.backend == "pytorch" else self.optimizer.update()
        return self.weights()

    def weights(self):
        if self.backend == "pytorch":
            wide = [p.detach().float() if p.dtype == torch.bfloat16 else p for p in self.params]
            return [param.detach().numpy().copy() for param in wide]
        return [np.array(getattr(param, "array", param)) for param in self.params]

    def slots(self):
        return self.optimizer.optfactory_run.snapshot(None).slots


def as_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype("float32")).bfloat16()
    return torch.from_numpy(array.copy("K"))


def assert_identical(found, expected):
    assert [a.tobytes() for a in found] == [a.tobytes() for a in expected]


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's threads crawl on small tensors when other processes share the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


# 16-bit weights.

SIXTEEN_BIT_CASES = [
    (backend, engine, dtype)
    for backend in ("pytorch", "numpy", "chainer", "jax", "keras")
    for engine in (["auto"] if backend in ("jax", "keras") else ENGINES)
    for dtype in ("float16", "bfloat16")
    if (backend, dtype) != ("chainer", "bfloat16")  # Chainer has no such dtype.
]


def after_zero_gradients(backend, engine, dtype, steps, **options):
    weight = np.ones(3, dtype)
    zero = np.zeros_like(weight)
    if backend == "jax":
        import jax
        import optax

        transform = optfactory.build("adamw", start := [jax.numpy.asarray(weight)], **options)

        def update(_, carry):
            increments, state = transform.update([jax.numpy.asarray(zero)], carry[1], carry[0])
            return optax.apply_updates(carry[0], increments), state

        return np.asarray(jax.lax.fori_loop(0, steps, update, (start, transform.init(start)))[0][0])
    if backend == "keras":
        import keras

        variables = [keras.Variable(weight, dtype=dtype)]
        optimizer = optfactory.build("adamw", variables, **options)
        for _ in range(steps):
            optimizer.apply([keras.ops.convert_to_tensor(zero)], variables)
        return variables[0].numpy()
    return Model(backend, [weight], engine=engine, **options).train([[zero]] * steps)[0]


@pytest.mark.parametrize(("backend", "engine", "dtype"), SIXTEEN_BIT_CASES)
def test_small_updates_add_up_and_zero_gradients_stay_finite(backend, engine, dtype):
    steps = 100 if backend == "keras" else 1000  # Keras's eager steps are slow.
    found = after_zero_gradients(backend, engine, dtype, steps, lr=1 / steps, weight_decay=0.01)
    assert found.astype("float32").tolist() == [float(np.array(0.99005, dtype))] * 3


@pytest.mark.parametrize("state_dtype", CODES)
@pytest.mark.parametrize("engine", ENGINES)
def test_small_updates_add_up_with_compact_state(engine, state_dtype):
    found = after_zero_gradients(
        "pytorch", engine, "bfloat16", 300, lr=1 / 300, state_dtype=state_dtype
    )
    assert found.tolist() == [float(ml_dtypes.bfloat16(0.99005))] * 3


@pytest.mark.parametrize("engine", ENGINES)
def test_weight_and_compensation_follow_float64(engine):
    weights, grads = problem([(200,)], 30, dtype=ml_dtypes.bfloat16)
    model = Model("pytorch", weights, engine=engine, lr=1e-4)
    found = master_weights(model.train(grads)[0], model.slots()["p0"]["compensation"], "bfloat16")
    wide = [[a.astype("float64") for a in arrays] for arrays in (weights, *grads)]
    assert (
        error(
            [found.astype("float64")], run_torch("AdamW", {"lr": 1e-4}, wide[0], wide[1:]), wide[0]
        )
        < 1e-4
    )


def test_float32_state_of_bfloat16_weights_loads_unchanged():
    weights, grads = problem([(50,)], 3, dtype=ml_dtypes.bfloat16)
    first, second = Model("pytorch", weights), Model("pytorch", weights)
    first.train(grads)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert second.slots()["p0"]["exp_avg"].dtype == "float32"
    assert_identical(second.slots()["p0"].values(), first.slots()["p0"].values())


# Compact state: accuracy.


@pytest.mark.parametrize("engine", ENGINES)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.lists(st.integers(0, 20), max_size=3), max_size=4), st.floats(-6, 3))
def test_int8_follows_torch_on_drawn_shapes(engine, shapes, exponent):
    weights, grads = problem([*shapes, (129,), (0, 3)], 20, 10**exponent, "float32")
    found = Model("pytorch", weights, engine=engine, state_dtype="int8").train(grads)
    assert error(found, run_torch("AdamW", {}, weights, grads), weights) < 0.05


@pytest.mark.parametrize(("state_dtype", "limit"), [("bfloat16", 0.01), ("int8", 0.05)])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_follows_its_float_form(name, state_dtype, limit):
    extras = {"sgd": {"momentum": 0.9}, "rmsprop": {"momentum": 0.5, "centered": True}}
    extras |= {"adam": {"amsgrad": True}, "adagrad": {"initial_accumulator_value": 0.3}}
    weights, grads = problem([(9, 70)], 40, dtype="float32")
    options = extras.get(name, {})
    expected = Model("numpy", weights, name, engine="array", **options).train(grads)
    # Compiling is slow, so only rules with an unusual state get a kernel of their own.
    for engine in ENGINES if name in ("adamw", "nadam", "rmsprop") else ["array"]:
        model = Model("numpy", weights, name, engine=engine, state_dtype=state_dtype, **options)
        assert error(model.train(grads), expected, weights) < limit


@pytest.mark.parametrize("state_dtype", CODES)
def test_backends_layouts_and_threads_agree(state_dtype):
    weights, grads = problem([(5, 60), (), (600_001,)], 3, dtype="float32")
    expected = Model("numpy", weights, state_dtype=state_dtype).train(grads)
    for backend, threads in [("chainer", 1), ("pytorch", 1), ("pytorch", 2)]:
        torch.set_num_threads(threads)
        assert_identical(Model(backend, weights, state_dtype=state_dtype).train(grads), expected)
    weights[0] = np.asfortranarray(weights[0])
    found = Model("pytorch", weights, state_dtype=state_dtype).train(grads)
    assert error(found[:1], expected[:1], weights[:1]) < (1e-3 if state_dtype == "int8" else 0.01)


@pytest.mark.parametrize("state_dtype", CODES)
def test_a_slow_average_keeps_moving(state_dtype):
    """Only the middle values decay, by 0.1% a step, so their block's range does not follow."""
    first = np.geomspace(0.01, 1, 128, dtype="float32")
    model = Model("numpy", [first], "adamw", state_dtype=state_dtype)
    later = first * 0.001**0.5
    later[1:-1] = 0
    first[0], later[0] = 0.001, 0.001 * 0.001**0.5
    model.train([[first], *[[later]] * 1000])
    ratios = model.slots()["p0"]["exp_avg_sq"] / (0.001 * first**2)
    assert ratios[1:-1].mean() == pytest.approx(0.999**1000, rel=0.05)
    assert ratios[[0, -1]] == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("tiny", [1e-3, 1e-6, 1e-10, 1e-15])
def test_rows_with_tiny_second_moments_do_not_blow_up(engine, tiny):
    weights, grads = problem([(16, 32)], 60, dtype="float32")
    for t, (grad,) in enumerate(grads):
        grad[::2] *= tiny * (t < 20 or t % 7 == 0)
    expected = run_torch("AdamW", {"eps": 1e-30}, weights, grads)
    found = Model("pytorch", weights, engine=engine, state_dtype="int8", eps=1e-30).train(grads)
    moved, should = (np.abs(w[0] - weights[0])[::2].max() for w in (found, expected))
    assert moved < 1.25 * should
    rows = slice(None) if tiny >= 1e-6 else slice(1, None, 2)
    assert error(*([w[0][rows]] for w in (found, expected, weights))) < 0.1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30, -1e38, 1e15])
def test_a_wild_gradient_leaves_its_neighbours_finite(engine, bad):
    weights, grads = problem([(100,)], 5, dtype="float32")
    grads[1][0][0] = bad
    found = Model("pytorch", weights, engine=engine, state_dtype="int8").train(grads)[0]
    assert np.abs(found - weights[0])[1:].max() < 0.02
    assert np.isnan(found[0]) != np.isfinite(bad)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_plugin_may_return_a_number_for_a_slot(engine):
    def update(xp, grad, param, state, h):
        return -h.lr * state.seen * grad, {"seen": -h.t}

    optfactory.register(
        "counting", Rule(update=update, options={"lr": Number(1.0)}, state={"seen": Slot()})
    )
    model = Model("numpy", [np.zeros(3, "float32")], "counting", engine=engine, state_dtype="int8")
    assert model.train([[np.ones(3, "float32")]] * 4)[0].tolist() == [6] * 3


def test_a_kernel_keeps_the_sign_of_a_slot_whose_root_is_taken():
    """Kernels spare a second moment the arithmetic on signs. These two only look like one."""

    def update(xp, grad, param, state, h):
        new = {"mean": 0.5 * state.mean + grad, "debt": state.debt + -1.0 * (grad * grad)}
        root = xp.where(new["mean"] > 0, xp.sqrt(new["mean"]), -xp.sqrt(-new["mean"]))
        return -h.lr * root, new

    state = {"mean": Slot(), "debt": Slot()}
    optfactory.register("rooted", Rule(update=update, options={"lr": Number(1.0)}, state=state))
    model = Model("numpy", [np.zeros(2, "float32")], "rooted", engine="fused", state_dtype="int8")
    model.train([[np.float32([1, -2])]] * 2)
    slots = model.slots()["p0"]
    np.testing.assert_allclose([slots["mean"], slots["debt"]], [[1.5, -3], [-2, -8]], 1e-4)


@pytest.mark.parametrize("compensation", ["int16", "stochastic"])
def test_truths_and_integers_pass_between_a_kernels_loops(compensation):
    """The moment depends on the weight's bits, and both on a test of the old moment."""

    def update(xp, grad, param, state, h):
        is_up = state.mean > 0
        mean = xp.where(is_up & (grad > 0), state.mean + param, grad)
        return xp.where(is_up & (param > 0), -h.lr * mean, 0.0), {"mean": mean}

    rule = Rule(update=update, options={"lr": Number(2.0**-6)}, state={"mean": Slot()})
    optfactory.register(name := f"testing_{compensation}", rule)
    weights, options = [np.full(2, 4, "bfloat16")], {"compensation": compensation}
    model = Model("numpy", weights, name, engine="fused", state_dtype="int8", **options)
    found = model.train([[np.array([4, -4], "bfloat16")]] * 2)
    assert found[0].tolist() == [3.875, 4] and model.slots()["p0"]["mean"].tolist() == [8, -4]


class Lstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(8, 24, batch_first=True), torch.nn.Linear(24, 10)

    def forward(self, images):
        return self.head(self.lstm(images.view(-1, 8, 8))[0][:, -1])


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_final_loss_on_the_digits(kind):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, losses = images.float() / 16, []
    for ours in (False, True):
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        model = torch.nn.Sequential(*layers) if kind == "mlp" else Lstm()
        optimizer = (
            optfactory.build("adamw", model, lr=3e-3, state_dtype="int8")
            if ours
            else torch.optim.AdamW(model.parameters(), lr=3e-3)
        )
        for batch in torch.randint(len(images), (200, 64)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        losses.append(torch.nn.functional.cross_entropy(model(images), labels).item())
    assert losses[0] < 1 and losses[1] == pytest.approx(losses[0], rel=0.02)


# Compact state: size, resuming and refusals.


@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float32", [8, 4, 2.125]), ("bfloat16", [10, 6, 4.125])]
)
def test_bytes_per_parameter(dtype, sizes):
    for state_dtype, size in zip([torch.float32, torch.bfloat16, np.int8], sizes, strict=True):
        model = Model("pytorch", [np.zeros(1280, dtype)], state_dtype=state_dtype)
        (state,) = model.optimizer.state_dict()["state"].values()
        assert sum(array.nbytes for array in state.values() if array.ndim) == size * 1280


def through_state_dict(source, target, folder):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def through_a_file(source, target, folder):
    optfactory.save_state(source, folder / "state.safetensors")
    optfactory.load_state(target, folder / "state.safetensors")


def through_npz(source, target, folder):
    import chainer

    chainer.serializers.save_npz(folder / "state.npz", source)
    chainer.serializers.load_npz(folder / "state.npz", target)


@pytest.mark.parametrize("state_dtype", CODES)
@pytest.mark.parametrize(
    ("backends", "engine", "dtype", "carry"),
    [
        (("pytorch", "pytorch"), "fused", "bfloat16", through_state_dict),
        (("pytorch", "pytorch"), "array", "float32", through_state_dict),
        (("pytorch", "pytorch"), "array", "bfloat16", through_a_file),
        (("pytorch", "numpy"), "fused", "float32", through_a_file),
        (("numpy", "chainer"), "fused", "float64", through_a_file),
        (("chainer", "chainer"), "array", "float16", through_npz),
    ],
)
def test_resuming_is_bit_identical(backends, engine, dtype, carry, state_dtype, tmp_path):
    weights, grads = problem([(7, 50), (), (0,), (3,)], 13, dtype=dtype)
    recipe = {"optimizer": {"name": "adamw"}, "state_dtype": state_dtype}
    first = Model(backends[0], weights, recipe, engine=engine)
    halfway = [w.astype(dtype) for w in first.train(grads[:6])]
    second = Model(backends[1], halfway, recipe, engine=engine)
    carry(first.optimizer, second.optimizer, tmp_path)
    assert_identical(second.train(grads[6:]), first.train(grads[6:]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(0, 2**30), st.floats(-7, 1.3), st.floats(-15, 15), st.sampled_from([0, 0.02, 0.5])
)
def test_a_snapshot_restores_the_same_values(seed, spread, exponent, negative):
    """From blocks of nearly equal values to ones that span all of float32."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        grads = 10**exponent * np.exp(10**spread * rng.standard_normal((2, 1, 700)))
        grads *= np.where(rng.random(700) < negative, -1, rng.random(700) < 0.9)
        grads = grads.astype("float32").clip(-1e30, 1e30)
    first, second = (Model("numpy", [np.zeros(700, "float32")], state_dtype="int8") for _ in "ab")
    first.train(grads)
    second.optimizer.optfactory_run.restore(first.optimizer.optfactory_run.snapshot(None), None)
    assert_identical(second.slots()["p0"].values(), first.slots()["p0"].values())


def test_state_dicts_convert_between_dtypes():
    weights, grads = problem([(300,)], 5, dtype="float32")
    source = Model("pytorch", weights)
    source.train(grads)
    expected = source.slots()["p0"]
    for state_dtype in ("int8", "bfloat16", "int8", "float32"):
        target = Model("pytorch", weights, state_dtype=state_dtype)
        keys = set(target.optimizer.state_dict()["state"][0])
        target.optimizer.load_state_dict(source.optimizer.state_dict())
        state, source = target.optimizer.state_dict()["state"][0], target
        assert set(state) == keys and state["exp_avg"].dtype == getattr(torch, state_dtype)
        for key, values in target.slots()["p0"].items():
            np.testing.assert_allclose(values, expected[key], rtol=0.07)


def test_codes_without_their_ranges_are_refused():
    model = Model("pytorch", [np.zeros(300, "float32")], state_dtype="int8")
    saved = copy.deepcopy(model.optimizer.state_dict())
    saved["state"][0]["exp_avg:top"] = torch.zeros(1)
    with pytest.raises(optfactory.OptFactoryError, match=r"exp_avg:top.*\(3,\)"):
        model.optimizer.load_state_dict(saved)


def test_the_recipe_key_round_trips_and_the_keyword_overrides_it():
    recipe = optfactory.load_recipe({"optimizer": {"name": "adam"}, "state_dtype": "int8"})
    assert optfactory.load_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe
    model = Model("pytorch", [np.zeros(3, "float32")], recipe, state_dtype="bfloat16")
    assert model.optimizer.state[model.params[0]]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("spec", "state_dtype", "message"),
    [
        ("adam", "int4", "bfloat16"),
        ("galore", "int8", "keeps none"),
        ("adafactor", "bfloat16", "keeps none"),
        ("torch.Adam", "int8", "native"),
    ],
)
def test_what_cannot_work_is_refused_when_building(spec, state_dtype, message):
    with pytest.raises(optfactory.OptFactoryError, match=f"(?s)state_dtype.*{message}"):
        optfactory.build(spec, torch.nn.Linear(3, 3), state_dtype=state_dtype)
