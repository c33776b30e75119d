"""Taking over a run from torch.optim or from Chainer's own optimizers, and handing it back."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch

import optfactory as of
from optfactory.errors import StateError

import optfactory.backends.chainer  # isort: skip
import chainer  # isort: skip

TORCH = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "foreach": True}),
    ("Adam", {"amsgrad": True, "fused": True}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("NAdam", {"momentum_decay": 0.01}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Adadelta", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    ("Adafactor", {"weight_decay": 0.1}),
    ("Muon", {"momentum": 0.8}),
]


def parameters(shapes=((4, 3), (3, 3), (3,)), dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]


def train(params, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.randn_like(param)
        opt.step()
    return [param.detach().clone() for param in params]


def stored(opt):
    """The `state_dict`, after a trip through a file that may hold nothing but data."""
    torch.save(opt.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(("name", "options"), TORCH)
@pytest.mark.parametrize("ours_first", [False, True])
def test_a_run_changes_hands_twice(name, options, ours_first):
    """Only the first optimizer is given the options: the others must take them from the state."""
    shapes = [(4, 3), (3, 3)] + [(3,)] * (name != "Muon")
    native, params = getattr(torch.optim, name), parameters(shapes)
    expected = train(params, native(params, lr=0.01, **options), range(9))
    params = parameters(shapes)
    makers = [lambda **k: native(params, **k), lambda **k: of.build(name, params, **k)]
    first, second = makers[::-1] if ours_first else makers
    opt = first(lr=0.01, convention="torch", **options) if ours_first else first(lr=0.01, **options)
    train(params, opt, range(3))
    for make, steps in [(second, range(3, 6)), (first, range(6, 9))]:
        saved, opt = stored(opt), make()
        opt.load_state_dict(saved)
        found = train(params, opt, steps)
    # torch.optim.Muon orthogonalises in bfloat16.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 if name == "Muon" else 1e-6)


def test_a_parameter_that_has_had_no_gradient_takes_its_own_first_step():
    results = []
    for hand_over in (False, True):
        params = parameters()
        train(params[:2], opt := torch.optim.Adam(params, lr=0.1), range(3))
        if hand_over:
            saved, opt = stored(opt), of.build("adam", params)
            opt.load_state_dict(saved)
        results.append(train(params, opt, range(3, 5)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_a_recipes_schedule_goes_on_from_the_steps_taken():
    params, schedule = parameters(), {"name": "linear", "total_steps": 10}
    recipe = {"optimizer": {"name": "adam", "lr": 1.0}, "schedule": schedule}
    train(params, native := torch.optim.Adam(params), range(3))
    (opt := of.build(recipe, params)).load_state_dict(stored(native))
    assert opt.param_groups[0]["lr"] == pytest.approx(0.7)
    native.load_state_dict(stored(opt))
    train(params, native, range(2))
    opt.load_state_dict(stored(native))
    assert opt.param_groups[0]["lr"] == pytest.approx(0.5)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_schedule_cannot_go_on_from_a_state_that_counts_no_steps(momentum):
    params = parameters()
    train(params, native := torch.optim.SGD(params, momentum=momentum), range(3))
    recipe = {"optimizer": {"name": "sgd", "momentum": momentum}, "schedule": "constant"}
    with pytest.raises(StateError, match="counts no steps"):
        of.build(recipe, params).load_state_dict(stored(native))


def test_the_runs_own_scheduler_goes_on():
    results = []
    for make in (torch.optim.AdamW, lambda params: of.build("adamw", params)):
        params = parameters()
        opt = torch.optim.AdamW(params, lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 8)
        for step in range(6):
            if step == 3:
                saved = stored(opt), scheduler.state_dict()
                scheduler = torch.optim.lr_scheduler.OneCycleLR(opt := make(params), 0.1, 8)
                opt.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            found = train(params, opt, [step])
            scheduler.step()
        results.append(found)
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stop", [0, 3, 4])
def test_our_own_state_resumes_bit_for_bit_with_layers_reordered(stop):
    recipe = {
        "optimizer": {"name": "adamw", "lr": 0.1},
        "schedule": {"name": "cosine", "total_steps": 5},
        "groups": [{"max_ndim": 1, "weight_decay": 0}],
        "accumulate": 2,
    }
    params = parameters([(3, 3), (3, 3), (3,), (3,)])
    train(params, opt := of.build(recipe, list(zip("abcd", params, strict=True))), range(stop))
    others = copy.deepcopy(params)
    resumed = of.build(recipe, list(zip("abcd", others, strict=True))[::-1])
    resumed.load_state_dict(opt.state_dict())  # Not through a file: it must not share memory.
    expected = train(params, opt, range(stop, 8))
    assert all(map(torch.equal, train(others, resumed, range(stop, 8)), expected))


def test_float32_state_for_bfloat16_weights_keeps_its_bits():
    params = parameters(dtype=torch.bfloat16)
    train(params, opt := of.build("adam", params), range(3))
    (resumed := of.build("adam", params)).load_state_dict(stored(opt))
    assert resumed.state[params[0]]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(stored(resumed)["state"], stored(opt)["state"], rtol=0, atol=0)


def trained(make):
    params = parameters()
    train(params, opt := make(params), range(2))
    return stored(opt)


def edited(change):
    change(saved := trained(torch.optim.Adam))
    return saved


def regrouped(params):
    named = list(zip("abc", params, strict=True))
    return torch.optim.Adam([{"params": named[1:]}, {"params": named[:1]}])


UNFIT = {
    "no optimizer's state_dict": lambda: {"weight": torch.zeros(3)},
    "no 'betas'": lambda: trained(torch.optim.SGD),
    "'exp_inf'": lambda: trained(torch.optim.Adamax),
    "another optimizer's, not adam's": lambda: trained(torch.optim.RAdam),
    "radam's, not adam's": lambda: trained(lambda params: of.build("radam", params)),
    "keras convention": lambda: trained(lambda p: of.build("adam", p, convention="keras")),
    r"hold \[2\] parameters": lambda: trained(lambda params: torch.optim.Adam(params[:2])),
    "in another way": lambda: trained(regrouped),
    "lacks 'exp_avg'": lambda: edited(lambda saved: saved["state"][2].pop("exp_avg")),
    "has shape": lambda: edited(lambda saved: saved["state"][2].update(exp_avg=torch.zeros(1))),
    "no tensor": lambda: edited(lambda saved: saved["state"][2].update(exp_avg=np.zeros(3))),
    "not one number": lambda: edited(lambda saved: saved["state"][2].update(step="2")),
    "no count": lambda: edited(lambda saved: saved["state"][2].update(step=torch.tensor(-1.0))),
    "lr": lambda: edited(lambda saved: saved["param_groups"][0].update(lr=-1.0)),
    "longer accumulation": lambda: trained(
        lambda params: of.build({"optimizer": "adam", "accumulate": 3}, params)
    ),
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_state_that_does_not_fit_changes_nothing(message):
    params = parameters()
    train(params, opt := of.build("adam", list(zip("abc", params, strict=True)), lr=0.5), [0])
    before = stored(opt)
    with pytest.raises(of.OptFactoryError, match=message):
        opt.load_state_dict(UNFIT[message]())
    assert stored(opt)["param_groups"] == before["param_groups"]
    torch.testing.assert_close(stored(opt)["state"], before["state"], rtol=0, atol=0)


GRAVES = {"lr": 1e-4, "rho": 0.95, "momentum": 0.9, "eps": 1e-4}
CHAINER = [
    ("SGD", "sgd", {}),
    ("MomentumSGD", "sgd", {"momentum": 0.9}),
    ("MomentumSGD", "sgd", {"momentum": 0.9, "lr": 0.01, "convention": None}),
    ("CorrectedMomentumSGD", "sgd", {"momentum": 0.9, "lr": 0.01, "convention": "torch"}),
    ("NesterovAG", "sgd", {"momentum": 0.9, "nesterov": True}),
    ("Adam", "adam", {}),
    ("AdamW", "adamw", {}),
    ("AMSGrad", "adam", {"amsgrad": True}),
    ("AdaDelta", "adadelta", {}),
    ("AdaGrad", "adagrad", {}),
    ("RMSprop", "rmsprop", {}),
    ("RMSpropGraves", "rmsprop", GRAVES | {"centered": True, "eps_inside_sqrt": True}),
]


def make_link(size=3):
    weights = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)
    return chainer.Chain(a=chainer.links.Linear(size, 2, initialW=weights))


def update(link, opt, steps):
    for step in steps:
        batch = np.random.default_rng(step).normal(size=(4, 3)).astype("float32")
        opt.update(lambda x: chainer.functions.sum((link.a(x) - 1) ** 2), batch)
    return np.column_stack([link.a.W.array, link.a.b.array])


def hand_over(source, target):
    chainer.serializers.save_npz(file := io.BytesIO(), source)
    file.seek(0)
    chainer.serializers.load_npz(file, target)


@pytest.mark.filterwarnings("ignore:The snapshot is read as MomentumSGD")
@pytest.mark.parametrize(("native", "name", "options"), CHAINER)
@pytest.mark.parametrize(("stop", "size"), [(0, 3), (3, 3), (3, None), (0, None)])
def test_a_native_chainer_snapshot_loads(native, name, options, stop, size):
    link, other = make_link(size), make_link(size)
    opt = getattr(chainer.optimizers, native)().setup(link)
    resumed = of.build({"optimizer": {"name": name, "convention": "chainer"} | options}, other)
    if stop:
        update(link, opt, range(stop))
        hand_over(link, other)
    opt.new_epoch()
    hand_over(opt, resumed)
    assert (resumed.t, resumed.epoch) == (stop, 1)
    expected = update(link, opt, range(stop, 6))
    np.testing.assert_allclose(update(other, resumed, range(stop, 6)), expected, 0, 1e-6)


@pytest.mark.parametrize(
    ("native", "name", "options"),
    [
        ("AdaGrad", "adam", {}),
        ("SGD", "sgd", {"momentum": 0.9}),
        ("Adam", "sgd", {"momentum": 0.9}),
        ("Adam", "adam", {"amsgrad": True}),
    ],
)
def test_another_chainer_optimizers_snapshot_changes_nothing(native, name, options):
    update(link := make_link(), opt := getattr(chainer.optimizers, native)().setup(link), range(3))
    update(other := make_link(), resumed := of.build(name, other, **options), [0])
    before = copy.deepcopy(other.a.W.update_rule.state)
    with pytest.raises(StateError, match="snapshot"):
        hand_over(opt, resumed)
    assert resumed.t == 1
    np.testing.assert_equal(other.a.W.update_rule.state, before)


def test_a_snapshot_may_hold_a_lazy_link_that_was_never_used():
    link, other = make_link(), make_link()
    for own in (link, other):
        own.add_link("unused", chainer.links.Linear(None, 2))
    update(link, opt := chainer.optimizers.Adam().setup(link), range(3))
    hand_over(link.a, other.a)
    hand_over(opt, resumed := of.build("adam", other, convention="chainer"))
    np.testing.assert_allclose(update(other, resumed, [3]), update(link, opt, [3]), 0, 1e-6)


@pytest.mark.parametrize("name", ["nadam", "adafactor", "sgd"])
@pytest.mark.parametrize("size", [3, None])
def test_a_chainer_trainer_resumes_from_its_snapshot_bit_for_bit(name, size, tmp_path):
    recipe = {
        "optimizer": {"name": name, "lr": 0.01},
        "schedule": {"name": "cosine", "total_steps": 5},
        "accumulate": 2,
    }

    def run(stop, resume=False):
        link = make_link(size)
        data = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
        updater = chainer.training.StandardUpdater(
            chainer.iterators.SerialIterator(data, 2, shuffle=False),
            of.build(recipe, link),
            loss_func=lambda x: chainer.functions.sum(link.a(x) ** 2),
        )
        trainer = chainer.training.Trainer(updater, (stop, "iteration"), tmp_path)
        trainer.extend(chainer.training.extensions.snapshot(), trigger=(3, "iteration"))
        if resume:
            chainer.serializers.load_npz(tmp_path / "snapshot_iter_3", trainer)
        trainer.run()
        return link.a.W.array

    expected = run(8)
    np.testing.assert_array_equal(run(8, resume=True), expected)


def test_a_state_file_remembers_the_switches_that_were_taken_over(tmp_path):
    params, path = parameters(), tmp_path / "state.safetensors"
    (opt := of.build("adam", params)).load_state_dict(
        trained(partial(torch.optim.Adam, amsgrad=True))
    )
    of.save_state(opt, path)
    with pytest.raises(StateError, match="saved with amsgrad=True, and has False"):
        of.load_state(of.build("adam", params), path)
    of.load_state(resumed := of.build("adam", [{"params": params, "amsgrad": True}]), path)
    torch.testing.assert_close(stored(resumed)["state"], stored(opt)["state"], rtol=0, atol=0)


def test_rates_that_one_group_cannot_hold_are_refused(tmp_path):
    params, path = parameters(), tmp_path / "state.safetensors"
    of.save_state(of.build("adam", [{"params": params[:1], "lr": 1}, {"params": params[1:]}]), path)
    with pytest.raises(StateError, match="'1' was saved with lr=0.001"):
        of.load_state(of.build("adam", params), path)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop", "Adadelta"])
def test_torch_optim_refuses_int8_codes_before_it_changes_anything(name):
    params, options = parameters(), {"momentum": 0.9} if name == "SGD" else {}
    train(params, opt := of.build(name, params, state_dtype="int8", **options), range(2))
    train(params, native := getattr(torch.optim, name)(params, **options), [0])
    before = stored(native)
    with pytest.raises(TypeError, match="not callable"):
        native.load_state_dict(stored(opt))
    assert stored(native)["param_groups"] == before["param_groups"]
    torch.testing.assert_close(stored(native)["state"], before["state"], rtol=0, atol=0)
    (wide := of.build(name, params)).load_state_dict(stored(opt))
    native.load_state_dict(stored(wide))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_int8_state_passes_through_a_distributed_checkpoint(flatten, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as api

    model = torch.nn.ParameterList(parameters())
    options = api.StateDictOptions(flatten_optimizer_state_dict=flatten)
    opt, resumed = (of.build("adam", model, state_dtype="int8") for _ in "ab")
    train(list(model), opt, range(2))
    checkpoint.save(
        api.get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path
    )
    saved = api.get_optimizer_state_dict(model, resumed, options=options)
    checkpoint.load(saved, checkpoint_id=tmp_path)
    api.set_optimizer_state_dict(model, resumed, saved, options=options)
    torch.testing.assert_close(stored(resumed)["state"], stored(opt)["state"], rtol=0, atol=0)
    assert "capturable" not in resumed.param_groups[0]


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adafactor", "Muon"])
def test_an_open_window_ends_when_torch_optim_trains_on(name):
    params = parameters([(4, 3), (3, 3)])
    recipe = {"optimizer": {"name": name, "lr": 0.1}, "accumulate": 2}
    train(params, opt := of.build(recipe, params), range(3))
    (native := getattr(torch.optim, name)(params)).load_state_dict(stored(opt))
    before = train(params, native, [3])
    opt.load_state_dict(stored(native))
    of.flush(opt)
    assert all(map(torch.equal, train(params, opt, [4]), before))
    others = copy.deepcopy(params)
    (native := getattr(torch.optim, name)(others)).load_state_dict(stored(opt))
    found = train(params, opt, [4])  # The mean of a gradient and itself.
    atol = 1e-2 if name == "Muon" else 1e-6
    torch.testing.assert_close(found, train(others, native, [4]), rtol=0, atol=atol)


@pytest.mark.parametrize("passed_on", [False, True])
def test_an_open_window_stays_if_nothing_else_has_trained(passed_on):
    params, name = parameters(), "Adam" if passed_on else "SGD"
    options = {"foreach": False, "differentiable": False} if passed_on else {"momentum": 0.9}
    recipe = {"optimizer": name, "accumulate": 2}
    train(params, native := getattr(torch.optim, name)(params, **options), range(2))
    (opt := of.build(recipe, params)).load_state_dict(stored(native))
    train(params, opt, range(3))
    native.load_state_dict(stored(opt))
    resumed = of.build(recipe, others := copy.deepcopy(params))
    resumed.load_state_dict(stored(native if passed_on else opt))
    assert all(map(torch.equal, train(others, resumed, [3]), train(params, opt, [3])))


def test_a_schedule_cannot_go_on_after_torchs_sgd_has_had_the_run():
    params = parameters()
    train(params, opt := of.build({"optimizer": "sgd", "schedule": "constant"}, params), [0])
    (native := torch.optim.SGD(params)).load_state_dict(stored(opt))
    with pytest.raises(StateError, match="counts no steps"):
        opt.load_state_dict(stored(native))


def test_adams_state_is_not_radams():
    with pytest.raises(StateError, match="not radam's"):
        of.build("radam", parameters()).load_state_dict(trained(torch.optim.Adam))


def test_state_loaded_in_inference_mode_can_be_trained():
    params = parameters()
    train(params, opt := of.build("adam", params, engine="array"), [0])
    resumed = of.build("adam", others := copy.deepcopy(params), engine="array")
    with torch.inference_mode():
        resumed.load_state_dict(opt.state_dict())
    assert all(map(torch.equal, train(others, resumed, [1]), train(params, opt, [1])))
