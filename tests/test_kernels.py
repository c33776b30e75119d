"""The kernels write through raw addresses. These tests try to make them write to the wrong one."""

import platform
import threading

import numpy as np
import pytest
import torch
from arrays import assert_same, draw
from eager import BACKENDS, Driver
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import optfactory as of
from optfactory.backends.pytorch import native
from optfactory.backends.pytorch.tensors import TorchTensors
from optfactory.engines.in_place import cache
from optfactory.engines.in_place.table import FusedPart
from optfactory.rules import Rule, Slot, Values, learning_rate

GUARD = 12345.0
LAYOUTS = ["plain", "transposed", "channels_last", "sliced", "offset", "unaligned"]


def laid_out(values, layout, arenas):
    """A copy of a 4-d tensor in the middle of guard values. `arenas` keeps what checks those."""
    size, item = values.numel(), values.element_size()
    raw = np.zeros((2 * size + 40) * item + 1, np.uint8)[int(layout == "unaligned") :]
    arena = torch.frombuffer(raw, dtype=values.dtype, count=2 * size + 40).fill_(GUARD)

    def view(flat):
        if layout == "sliced":
            return flat[16 : 16 + 2 * size : 2].view(values.shape)
        order = {"transposed": (3, 2, 1, 0), "channels_last": (0, 2, 3, 1)}.get(
            layout, (0, 1, 2, 3)
        )
        start = 17 if layout == "offset" else 16
        stored = flat[start : start + size].view([values.shape[axis] for axis in order])
        return stored.permute(*np.argsort(order))

    outside = torch.ones(len(arena), dtype=torch.bool)
    view(outside).fill_(False)
    arenas.append((arena, outside, arena[outside].clone()))
    return view(arena).copy_(values)


class Swaps(RuleBasedStateMachine):
    """Our optimizer and torch.optim's, while everything under ours is swapped between steps."""

    indices, layouts = st.integers(0, 2), st.sampled_from(LAYOUTS)

    @initialize(shapes=st.lists(st.tuples(*[st.integers(1, 5)] * 4), min_size=3, max_size=3))
    def build(self, shapes):
        self.random = torch.Generator().manual_seed(0)
        self.arenas = []
        self.reference = [self.noise(shape).requires_grad_() for shape in shapes]
        self.params = [
            laid_out(p.detach(), "plain", self.arenas).requires_grad_() for p in self.reference
        ]
        self.opt = of.build("adamw", self.params, lr=0.1, engine="fused")
        self.peer = torch.optim.AdamW(self.reference, lr=0.1)

    def noise(self, shape):
        return torch.randn(shape, generator=self.random).double()

    @rule(index=indices, layout=layouts, dtype=st.sampled_from([torch.float32, torch.float64]))
    def replace_storage(self, index, layout, dtype):
        param = self.params[index]
        old, param.grad = param.data, None
        param.data = laid_out(old.to(dtype), layout, self.arenas)
        self.retire(old)

    @rule(
        index=indices,
        layout=layouts,
        key=st.sampled_from(["exp_avg", "exp_avg_sq"]),
        data=st.booleans(),
    )
    def replace_state(self, index, layout, key, data):
        state = self.opt.state[self.params[index]]
        old = state[key].data
        if data:
            state[key].data = laid_out(old, layout, self.arenas)
        else:
            state[key] = laid_out(old, layout, self.arenas)
        self.retire(old)

    def retire(self, old):
        self.arenas.append((old, torch.ones_like(old, dtype=torch.bool), old.flatten().clone()))

    @rule()
    def reload(self):
        self.opt.load_state_dict(self.opt.state_dict())

    @rule(layouts=st.lists(st.sampled_from([None, *LAYOUTS]), min_size=3, max_size=3))
    def step(self, layouts):
        for _ in range(2):  # The second step takes the path that trusts the first one's checks.
            for param, twin, layout in zip(self.params, self.reference, layouts, strict=True):
                twin.grad = layout and self.noise(twin.shape)
                param.grad = layout and laid_out(twin.grad.to(param.dtype), layout, self.arenas)
            self.opt.step()
            self.peer.step()
        for param, twin in zip(self.params, self.reference, strict=True):
            torch.testing.assert_close(param.double(), twin, rtol=1e-5, atol=1e-5)
        for arena, outside, expected in self.arenas:
            assert torch.equal(arena[outside], expected)


TestSwaps = Swaps.TestCase
TestSwaps.settings = settings(
    max_examples=25, stateful_step_count=16, deadline=None, derandomize=True
)


def numpy_layouts(values):
    yield values.copy()
    yield np.asfortranarray(values)
    yield np.repeat(values, 2, axis=1)[:, ::2]
    yield values[::-1].copy()[::-1]
    yield values.astype(values.dtype.newbyteorder())
    yield np.frombuffer(bytearray(b"x" + values.tobytes()), values.dtype, offset=1).reshape(
        values.shape
    )


def test_every_numpy_layout_of_parameter_gradient_and_state_gives_one_result():
    start, grad = draw({"w": (3, 5), "g": (3, 5)}, 0).values()
    twin = torch.tensor(start, requires_grad=True)
    peer, twin.grad = torch.optim.Adam([twin], lr=0.1), torch.tensor(grad)
    for _ in range(6):
        peer.step()
    for param in numpy_layouts(start):
        opt = of.build("adam", {"w": param}, lr=0.1, engine="fused")
        for index, odd in enumerate(numpy_layouts(grad)):
            opt.state["w"]["exp_avg"] = list(numpy_layouts(opt.state["w"]["exp_avg"]))[-index]
            opt.step({"w": odd})
        np.testing.assert_allclose(param, twin.detach(), rtol=1e-12)


def test_a_numpy_array_changed_in_place_is_noticed():
    param = np.zeros(4)
    opt = of.build("sgd", {"w": param}, engine="fused")
    opt.step({"w": np.ones(4)})
    param.resize(2, refcheck=False)
    with pytest.raises(of.OptFactoryError, match="shape"):
        opt.step({"w": np.ones(4)})
    opt.step({"w": np.ones(2)})
    assert param.tolist() == [-2, -2]


@pytest.fixture(params=["compiled", "plain"])
def either_watch(request, monkeypatch):
    """Tensors are checked in compiled code or, on an older PyTorch, from Python."""
    if request.param == "plain":
        monkeypatch.setattr(native, "compiled_watch", lambda: None)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.t(),
        lambda x: x.view(torch.int32),
        lambda x: x.view(9),
        lambda x: x[:2],
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: x.as_subclass(type("Sub", (torch.Tensor,), {})),
        lambda x: x.numpy(),
        lambda x: None,
        torch._neg_view,
        lambda x: (x.untyped_storage().resize_(0), x)[1],
        lambda x: (x.untyped_storage().resize_(40), x)[1],
    ],
)
def test_the_watch_gives_addresses_only_for_the_same_layout(change, either_watch):
    empty, stack = torch.zeros(0), torch.zeros(2, 3, 3)
    watch = TorchTensors().watch([empty, stack[0]])
    assert watch([empty, stack[1]]).tolist() == [0, stack[1].data_ptr()]
    assert watch([empty]) is None
    assert watch([empty, change(stack[1])]) is None


def test_a_view_at_the_same_address_is_noticed(either_watch):
    param = torch.zeros(3, 3, requires_grad=True)
    opt = of.build("sgd", [param], engine="fused")
    param.grad = torch.arange(9.0).view(3, 3)
    opt.step()
    param.data = param.data.t()
    opt.step()
    assert torch.equal(param, -param.grad.t() - param.grad)
    param.grad = torch._neg_view(param.grad.t().contiguous().t())
    opt.step()
    assert torch.equal(param, param.grad.t())


def test_parameters_that_share_memory_are_updated_in_turn():
    memory = torch.zeros(2**20)
    params = [memory[:-1].requires_grad_(), memory[1:].requires_grad_()]
    opt = of.build("sgd", params)
    for param in params:
        param.grad = torch.ones_like(param)
    opt.step()
    assert memory[1:-1].eq(-2).all()
    assert of.engine_report(opt)["0"] == ("array", "it shares memory with another parameter")


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_scalar_and_mixed_tensors_all_update(backend, engine):
    weights = {
        "e": np.zeros((0, 3), "f4"),
        "s": np.zeros((), "f8"),
        "h": np.zeros(3, "f2"),
        "w": np.zeros(2, "f4"),
    }
    driver = Driver(backend, {"optimizer": "adam", "clip": 9}, weights, lr=0.5, engine=engine)
    for _ in range(2):
        driver.step({name: np.ones_like(values) for name, values in weights.items()})
    for name, values in driver.weights().items():
        assert values.dtype == weights[name].dtype
        np.testing.assert_allclose(values, np.full(values.shape, -1.0), rtol=1e-6)


def test_a_device_without_a_kernel_takes_the_array_engine():
    params = [torch.zeros(2, device=device, requires_grad=True) for device in ("meta", "cpu")]
    opt = of.build("sgd", params)
    for param in params:
        param.grad = torch.ones_like(param)
    opt.step()
    assert params[1].tolist() == [-1, -1]
    assert [engine for engine, _ in of.engine_report(opt).values()] == ["array", "cpu"]


@pytest.mark.parametrize("name", ["adamw", "nadam", "rmsprop"])
def test_backends_and_thread_counts_give_identical_bits(name, monkeypatch):
    shapes, results, threads = {"b": (700, 1001), "a": (77,)}, [], torch.get_num_threads()
    for backend, count in [("pytorch", 1), ("pytorch", 3), ("chainer", 2), ("numpy", 1)]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        torch.set_num_threads(count)
        driver = Driver(
            backend, {"optimizer": name, "clip": 1}, draw(shapes, 0, "f4"), engine="fused"
        )
        for seed in (1, 2, 3):
            driver.step(draw(shapes, seed, "f4"))
        assert torch.get_num_threads() == count
        torch.set_num_threads(threads)
        results.append(driver.weights())
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("backend", ["pytorch", "numpy"])
def test_two_optimizers_step_in_two_threads(backend, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    drivers = [Driver(backend, "sgd", {"w": np.zeros(2**20, "f4")}) for _ in range(2)]

    def train(driver):
        torch.set_num_threads(2)
        for _ in range(30):
            driver.step({"w": np.ones(2**20, "f4")})

    count = torch.get_num_threads()
    threads = [threading.Thread(target=train, args=[driver]) for driver in drivers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    torch.set_num_threads(count)
    assert all((driver.weights()["w"] == -30).all() for driver in drivers)


def test_threads_that_share_an_optimizer_each_update_once():
    param = torch.zeros(2**22, requires_grad=True)
    opt, param.grad = of.build("sgd", [param]), torch.ones(2**22)
    threads = [threading.Thread(target=lambda: [opt.step() for _ in range(10)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert param.eq(-30).all()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("which", ["param", "grad", "momentum_buffer", "step"])
@pytest.mark.parametrize("how", ["fused", "array", "sliced", "subclass", "muon"])
def test_freed_memory_is_an_error_that_changes_nothing(how, which, steps_before):
    other = torch.zeros(3, 3, requires_grad=True)
    param = {
        "sliced": torch.zeros(3, 6)[:, ::2],
        "subclass": torch.zeros(3, 3).as_subclass(type("Sub", (torch.Tensor,), {})),
    }.get(how, torch.zeros(3, 3))
    name, engine = "muon" if how == "muon" else "sgd", "array" if how == "array" else "fused"
    opt = of.build(name, [other, param.requires_grad_()], momentum=0.5, engine=engine)
    other.grad, param.grad = torch.ones(3, 3), torch.ones(3, 3)
    for _ in range(steps_before):
        opt.step()
    storage = {"param": param, "grad": param.grad, **opt.state[param]}[which].untyped_storage()
    before, content, grad = other.clone(), storage.clone(), param.grad
    storage.resize_(0)
    with pytest.raises(of.OptFactoryError, match="freed"):
        opt.step()
    assert torch.equal(other, before)

    param.grad = None  # It is left alone while it has no gradient.
    opt.step()
    assert not torch.equal(other, before)
    param.grad = grad
    with pytest.raises(of.OptFactoryError, match="freed"):
        opt.step()
    storage.resize_(content.nbytes()).copy_(content)
    other.grad = None
    opt.step()
    torch.testing.assert_close(param.as_subclass(torch.Tensor), other)


def test_freed_state_is_not_saved(tmp_path):
    param = torch.zeros(3, requires_grad=True)
    opt = of.build("adam", [param])
    opt.state[param]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(of.OptFactoryError, match="freed"):
        of.save_state(opt, tmp_path / "state.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_zero_gradient_that_has_no_memory_is_not_freed():
    param = torch.ones(3, requires_grad=True)
    opt = of.build("sgd", [param], weight_decay=0.5)
    param.sgn().sum().backward()
    opt.step()
    assert param.tolist() == [0.5] * 3


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_may_be_resized_until_its_first_update(accumulate):
    param = torch.zeros(2, requires_grad=True)
    opt = of.build({"optimizer": "adam", "accumulate": accumulate}, [param], lr=0.5)

    def update(size):
        param.data = torch.zeros(size)
        param.grad = torch.ones(size)
        for _ in range(accumulate):
            opt.step()

    update(3)
    assert param.tolist() == pytest.approx([-0.5] * 3)
    with pytest.raises(of.OptFactoryError, match="has shape"):
        update(4)


def test_names_follow_parameters_that_move_between_groups():
    a, b, c, d, e = (torch.zeros(1, requires_grad=True) for _ in range(5))
    opt = of.build("adam", [{"params": [("a", a), ("b", b)]}, {"params": [("c", c)]}])
    first, second = (group["params"] for group in opt.param_groups)

    def names():
        return [group["param_names"] for group in opt.state_dict()["param_groups"]]

    first[0], second[0] = c, a
    assert names() == [["c", "b"], ["a"]]
    second.append(first.pop())
    assert names() == [["c"], ["a", "b"]]
    first[0] = d
    second.append(e)
    assert list(of.engine_report(opt)) == ["a", "b", "c", "1.2"]
    opt.load_state_dict(opt.state_dict())


def test_state_made_while_saving_in_inference_mode_can_be_updated():
    param = torch.zeros(1)
    opt = of.build("sgd", [param], momentum=0.5, engine="array")
    param.requires_grad_().grad = torch.ones(1)
    with torch.inference_mode():
        opt.state_dict()
    opt.step()
    assert param.item() == -1


def test_an_update_that_ctrl_c_follows_is_not_applied_again(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    param = torch.zeros(1, requires_grad=True)
    opt, param.grad = of.build({"optimizer": "sgd", "accumulate": 2}, [param]), torch.ones(1)
    opt.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FusedPart, "mark_written", interrupt)
        opt.step()
    opt.step()
    assert param.item() == -1


@pytest.mark.huge
def test_a_tensor_past_two_billion_values_updates_to_its_end():
    # Pages of zeros that are only read take no memory, so this needs 8 GB for the weights alone.
    param, grad = np.zeros(2**31 + 3, "float32"), np.zeros(2**31 + 3, "float32")
    grad[-1] = 2
    of.build({"optimizer": "sgd", "clip": 1}, {"w": param}, engine="fused").step({"w": grad})
    assert param[-2:].tolist() == pytest.approx([0, -1])


def test_backward_through_a_stale_graph_is_pytorchs_error():
    param = torch.ones(3, requires_grad=True)
    opt = of.build("adam", [param], engine="fused")
    loss, param.grad = (param * param).sum(), torch.ones(3)
    opt.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("clip", [{"norm": 1}, {"norm": 1, "p": "inf"}, {"value": 1}])
@pytest.mark.parametrize("position", [0, 70_000, -1])
def test_one_nan_anywhere_is_found(position, clip):
    params, grad = {"w": np.zeros(70_003, "f4")}, np.ones(70_003, "f4")
    grad[position] = np.nan
    opt = of.build({"optimizer": "sgd", "clip": clip, "nonfinite": "raise"}, params, engine="fused")
    with pytest.raises(of.OptFactoryError, match="'w' is not finite"):
        opt.step({"w": grad})
    assert not params["w"].any()


def test_moments_never_linger_as_denormals_and_the_float_mode_is_restored():
    opt = of.build("adam", {"w": np.zeros(64, "f4")}, engine="fused")
    opt.state["w"]["exp_avg"][...] = 1.2e-38
    opt.step({"w": np.zeros(64, "f4")})
    assert opt.state["w"]["exp_avg"].any() == (platform.machine() not in ("x86_64", "AMD64"))
    assert np.float32(1e-38) * np.float32(0.1) > 0


@pytest.mark.parametrize("eps", [0.0, 1e-30, 1e-15, 1e-8])
@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_gradients_whose_squares_are_denormal_move_as_in_torch_optim(name, eps):
    grad = torch.tensor([1e-12, 1e-17, 1e-18, 1e-19])
    ordinary, param = (torch.zeros(4, requires_grad=True) for _ in range(2))
    twin = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    opt = of.build(name, [{"params": [ordinary]}, {"params": [param]}], lr=0.1, engine="fused")
    peer = getattr(torch.optim, name)([twin], lr=0.1, eps=eps)
    ordinary.grad = grad
    opt.step()
    opt.param_groups[1]["eps"], param.grad, twin.grad = eps, grad, grad.double()
    for _ in range(3):
        opt.step()
        peer.step()
    torch.testing.assert_close(param.double(), twin, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("spec", "grad", "moved"),
    [
        ({"optimizer": {"name": "adam", "eps": 1e-30}, "state_dtype": "bfloat16"}, 1e-18, 0.1),
        ({"optimizer": {"name": "adam", "eps": 1e-30}, "state_dtype": "int8"}, 1e-18, 0.1),
        ({"optimizer": {"name": "adabelief", "eps": 1e-30, "eps_root": 0}}, 1e-18, 0.1 / 0.9),
        ({"optimizer": {"name": "lamb", "eps": 1e-30}}, 1e-18, 0.1),
        ({"optimizer": "lion"}, 1e-39, 0.1),
        ({"optimizer": "sgd", "accumulate": 2}, 1e-39, 1e-40),
    ],
)
def test_denormals_count_wherever_a_rule_would_magnify_their_loss(spec, grad, moved):
    params = {"w": np.zeros(3, "f4")}
    opt = of.build(spec, params, lr=0.1, engine="fused")
    for _ in range(spec.get("accumulate", 1)):
        opt.step({"w": np.full(3, grad, "f4")})
    np.testing.assert_allclose(params["w"], -moved, rtol=1e-3)


def test_the_norm_counts_denormal_gradients():
    opt = of.build({"optimizer": "adam", "clip": 1}, {"w": np.zeros(4, "f4")}, engine="fused")
    opt.step({"w": np.full(4, 1e-39, "f4")})
    assert of.grad_norm(opt) == pytest.approx(2e-39, rel=1e-5, abs=0)


def test_no_new_number_compiles_a_kernel(monkeypatch):
    def train(x):
        options = {"lr": x, "beta1": x, "beta2": x, "eps": x**40, "weight_decay": x}
        schedule = {"name": "cosine", "total_steps": int(100 * x)}
        for clip in ({"norm": x}, {"norm": x, "p": 3 + x}, {"value": x}):
            spec = {"optimizer": "adam", "clip": clip, "schedule": schedule}
            opt = of.build(spec, {"w": np.ones(2, "f4")}, **options, engine="fused")
            opt.step({"w": np.ones(2, "f4")})
            assert opt.state["w"]["step"] == 1

    train(0.9)
    monkeypatch.setattr(cache, "load_module", pytest.fail)
    train(0.2)


def every_function(xp, grad, param, state, h):
    size = xp.abs(grad) + 0.5
    mixed = xp.tanh(xp.cos(grad)) + xp.exp(-size) * xp.expm1(grad) + xp.log(size) + xp.floor(grad)
    mixed = mixed + xp.clip(grad, -0.3, h.lr) + 2 / size + 2**grad + size**1.5 + (1 - xp.sign(grad))
    keep = ((grad > 0) & (param <= 1) | (grad == 0)) & xp.isfinite(grad)
    increment = xp.where(keep, mixed, 0.1) * xp.where(grad < 1, 0.3, 1.0) + state.older
    return h.lr * increment * xp.sign(h.t), {"older": state.old, "old": param}


EVERY_FUNCTION = Rule(
    update=every_function,
    options={"lr": learning_rate(0.1)},
    state={"old": Slot(), "older": Slot(initial=2.0)},
)


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize("backend", ["pytorch", "numpy"])
def test_the_whole_xp_protocol_means_what_numpy_means(backend, engine):
    shapes = {"a": (40,), "b": (3, 3)}
    expected = draw(shapes, 0)
    driver = Driver(backend, f"{__name__}:EVERY_FUNCTION", expected, engine=engine)
    states = {name: {"old": 0.0, "older": 2.0} for name in shapes}
    for t in (1, 2, 3):
        grads = draw(shapes, t)
        driver.step(grads)
        for name, grad in grads.items():
            state, h = Values(**states[name]), Values(lr=0.1, t=t)
            increment, states[name] = every_function(np, grad, expected[name], state, h)
            expected[name] = expected[name] + increment
    for name, values in driver.weights().items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-12)


def branching(xp, grad, param, state, h):
    return (-h.lr * grad if h.t > 1 else 0 * grad), {}


BRANCHING = Rule(update=branching, options={"lr": learning_rate(1.0)})


def test_a_rule_that_cannot_be_traced_runs_unfused_and_says_why():
    params = {"w": np.zeros(1)}
    with pytest.raises(of.OptFactoryError, match="xp.where"):
        of.build(f"{__name__}:BRANCHING", params, engine="fused")
    opt = of.build(f"{__name__}:BRANCHING", params)
    with pytest.warns(of.OptFactoryWarning, match="branches on a value"):
        opt.step({"w": np.ones(1)})
    opt.step({"w": np.ones(1)})
    assert params["w"][0] == -1


def test_a_rule_that_casts_gets_its_rounding():
    def update(xp, grad, param, state, h):
        return -h.lr * xp.astype(xp.astype(grad, "bfloat16"), "float32"), {}

    of.register("casting", Rule(update=update, options={"lr": learning_rate(1.0)}))
    param = torch.zeros(1, requires_grad=True)
    opt, param.grad = of.build("casting", [param]), torch.tensor([1.001])
    opt.step()
    assert param.item() == -1
    assert "cannot cast to bfloat16" in of.engine_report(opt)["0"][1]
