"""Whatever saves must load, and go on as the unbroken run does."""

import copy
import io
import json
import random

import numpy as np
import pytest
import torch
from arrays import chainer
from torch import nn

import optfactory as of
from optfactory.errors import StateError
from optfactory.state import file

COSINE = {"name": "cosine", "total_steps": 10}


def weights(count, size=1):
    return [nn.Parameter(torch.ones(size)) for _ in range(count)]


def step(opt, params, *grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.full_like(param, grad)
    opt.step()


def stored(opt):
    torch.save(opt.state_dict(), buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.fixture(params=["state_dict", "file"])
def carry(request, tmp_path):
    def through_a_file(source, target):
        of.save_state(source, tmp_path / "state")
        of.load_state(target, tmp_path / "state")

    if request.param == "file":
        return through_a_file
    return lambda source, target: target.load_state_dict(stored(source))


@pytest.mark.parametrize("recipe", [{}, {"accumulate": 2}, {"state_dtype": "int8"}])
def test_an_initial_state_dict_resets_the_optimizer(recipe):
    params = weights(1)
    opt = of.build({"optimizer": {"name": "adamw", "lr": 0.1}} | recipe, params)
    initial = opt.state_dict()
    for _ in range(2):
        for _ in range(5):
            step(opt, params, 100)
        opt.param_groups[0].update(lr=1.0, initial_lr=2.0)
        params[0].data.fill_(1)
        opt.load_state_dict(initial)
        step(opt, params, -1)
        of.flush(opt)
        assert params[0].item() == pytest.approx(1.099) and "initial_lr" not in opt.param_groups[0]


def test_a_state_dict_that_steps_have_changed_is_reported_and_stays_whole():
    params, others = weights(1), weights(1)
    recipe = {"optimizer": "adam", "schedule": COSINE, "accumulate": 2}
    opt, unbroken = of.build(recipe, params), of.build(recipe, others)
    for number in range(8):
        if number == 2:
            shared = opt.state_dict()
        if number == 5:
            with pytest.warns(of.OptFactoryWarning, match="deepcopy"):
                opt.load_state_dict(shared)
        step(opt, params, number)
        step(unbroken, others, number)
    assert torch.equal(*params, *others)


@pytest.mark.parametrize("still_frozen", [False, True])
def test_a_parameter_that_has_only_been_in_a_window_resumes(carry, still_frozen):
    params, recipe = weights(2), {"optimizer": {"name": "adam", "lr": 0.1}, "accumulate": 4}
    params[1].requires_grad_(False)
    opt, resumed = of.build(recipe, params), of.build(recipe, params)
    params[1].requires_grad_()
    step(opt, params, 1, 1)
    params[1].requires_grad_(not still_frozen)
    carry(opt, resumed)
    of.flush(resumed)
    assert params[1].item() == pytest.approx(0.9)


@pytest.mark.parametrize("source", ["torch", "ours", "scheduled"])
def test_saved_groups_keep_their_differences_under_a_schedule(source):
    a, b = weights(2)
    recipe = {
        "optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.1},
        "schedule": "constant",
        "schedules": {"weight_decay": "constant"},
    }
    groups = [{"params": [a], "weight_decay": 0}, {"params": [b], "lr": 1e-5}]
    if source == "torch":
        saved = torch.optim.AdamW(groups, weight_decay=0.1)
    else:
        saved = of.build(
            recipe if source == "scheduled" else {"optimizer": recipe["optimizer"]}, groups
        )
    step(saved, [a, b], 1, 1)
    opt = of.build(recipe, [{"params": [a]}, {"params": [b]}])
    if source == "ours":
        with pytest.warns(of.OptFactoryWarning, match="schedule is unset"):
            opt.load_state_dict(stored(saved))
    else:
        opt.load_state_dict(stored(saved))
    step(opt, [a, b], 1, 1)
    found = [(group["lr"], group["weight_decay"]) for group in opt.param_groups]
    np.testing.assert_allclose(found, [(1e-3, 0), (1e-5, 0.1)])


@pytest.mark.parametrize("schedule", [None, COSINE])
@pytest.mark.parametrize("backend", ["pytorch", "numpy"])
def test_rates_that_the_groups_cannot_hold_are_refused(schedule, backend, tmp_path):
    a, b = zip("ab", weights(2), strict=True)
    recipe = {"optimizer": "adam", "schedule": schedule}
    saved = of.build(recipe, [{"params": [a]}, {"params": [b], "lr": 1e-5}])
    step(saved, [a[1], b[1]], 1, 1)
    of.save_state(saved, tmp_path / "state")
    opt = of.build(recipe, [a, b] if backend == "pytorch" else {k: np.ones(1) for k in "ab"})
    with pytest.raises(StateError, match="was saved with lr="):
        of.load_state(opt, tmp_path / "state")
    assert of.current_lr(opt) == 1e-3 and not any(own["step"] for own in opt.state.values())


def test_nameless_parameters_go_by_their_place_in_the_groups(carry):
    a, b, c = weights(3)
    opt = of.build("adam", [{"params": [a, b]}, {"params": [c]}])
    opt.param_groups[1]["params"].append(opt.param_groups[0]["params"].pop())
    step(opt, [a, b, c], 10, 20, 30)
    carry(opt, resumed := of.build("adam", [{"params": [a]}, {"params": [c, b]}]))
    assert [resumed.state[p]["exp_avg"].item() for p in (a, b, c)] == pytest.approx([1, 2, 3])


def test_nameless_parameters_among_named_ones_go_by_their_place(carry):
    a, b, c = weights(3)
    opt = of.build("adam", [{"params": [("a", a)]}, {"params": [b, c]}])
    opt.param_groups[1]["params"].reverse()
    step(opt, [a, b, c], 10, 20, 30)
    carry(opt, resumed := of.build("adam", [{"params": [("a", a)]}, {"params": [c, b]}]))
    assert [resumed.state[p]["exp_avg"].item() for p in (a, b, c)] == pytest.approx([1, 2, 3])


def test_a_parameter_that_leaves_and_comes_back_keeps_its_state_and_name():
    a, b = weights(2)
    opt = of.build("adam", [("a", a), ("b", b)])
    step(opt, [a, b], 10, 20)
    opt.param_groups[0]["params"].pop()
    step(opt, [a, b], 10, 20)
    assert list(opt.state_dict()["state"]) == [0]
    opt.add_param_group({"params": [b]})
    assert opt.state[b]["exp_avg"].item() == pytest.approx(2)
    assert opt.param_groups[1]["param_names"] == ["b"]
    opt.param_groups.pop()
    del opt.state[b]
    opt.add_param_group({"params": [("b", weights(1)[0])]})
    assert opt.param_groups[1]["param_names"] == ["b"]


def test_torch_optim_can_add_a_group_after_loading_a_nameless_state():
    a, b = weights(2)
    (native := torch.optim.Adam([a])).load_state_dict(of.build("adam", [a]).state_dict())
    native.add_param_group({"params": [b]})
    step(native, [a, b], 1, 1)
    assert a.item() == b.item() == pytest.approx(0.999)


def test_keys_of_others_are_saved_and_loaded(carry):
    params = weights(1, 3)
    opt, resumed = of.build("adam", params), of.build("adam", params)
    own = {"mask": torch.tensor([True, False, True]), 7: torch.ones(2, dtype=torch.bfloat16)}
    opt.state[params[0]].update(own, label=("a", [1.5, None]))
    opt.state["mine"] = {"count": torch.tensor(2**60)}
    resumed.state["outdated"] = 1
    step(opt, params, 1)
    carry(opt, resumed)
    step(resumed, params, 1)
    state = resumed.state[params[0]]
    torch.testing.assert_close({key: state[key] for key in own}, own)
    assert state["label"] == ("a", [1.5, None]) and state["step"] == 2
    assert resumed.state["mine"]["count"] == 2**60 and "outdated" not in resumed.state


def test_an_object_that_a_file_cannot_hold_is_refused(tmp_path):
    opt = of.build("adam", weights(1))
    opt.state["mine"] = random.Random()
    with pytest.raises(StateError, match="Random"):
        of.save_state(opt, tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_timms_lookahead_resumes(carry, timm):
    Lookahead = timm.optim.Lookahead
    params, others = weights(1), weights(1)
    opt, native = of.build("adam", params, lr=0.1), torch.optim.Adam(others, lr=0.1)
    wrapped, reference = Lookahead(opt, k=3), Lookahead(native, k=3)
    for number in range(10):
        if number == 4:
            wrapped = Lookahead(resumed := of.build("adam", params, lr=0.1), k=3)
            carry(opt, resumed)
            wrapped.param_groups = resumed.param_groups
        step(wrapped, params, number - 3)
        step(reference, others, number - 3)
    torch.testing.assert_close(params, others)


def test_another_schedule_applies_and_is_named():
    params = weights(1)
    step(saved := of.build({"optimizer": "sgd", "schedule": COSINE}, params), params, 1)
    opt = of.build({"optimizer": "sgd", "schedule": COSINE | {"total_steps": 2}}, params)
    with pytest.warns(of.OptFactoryWarning, match="total_steps is 10 in the file and 2 here"):
        opt.load_state_dict(stored(saved))
    assert of.current_lr(opt) == pytest.approx(0.5)


def test_without_the_saved_schedule_the_recipes_rate_applies():
    params = weights(1)
    saved = of.build({"optimizer": "sgd", "schedule": COSINE | {"total_steps": 1}}, params)
    step(saved, params, 1)
    with pytest.warns(of.OptFactoryWarning, match="unset here"):
        (opt := of.build("sgd", params, lr=0.5)).load_state_dict(stored(saved))
    assert opt.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("schedule", [None, COSINE])
def test_a_dicts_scale_is_applied_once_after_resuming(carry, schedule):
    a, b = weights(2)
    groups = [{"params": [a], "lr_scale": 0.25}, {"params": [b]}]
    opt, resumed = (of.build({"optimizer": "sgd", "schedule": schedule}, groups) for _ in "12")
    step(opt, [a, b], 1, 1)
    carry(opt, resumed)
    step(resumed, [a, b], 1, 1)
    assert 1 - a.item() == pytest.approx((1 - b.item()) / 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_nameless_parameters_pass_through_a_flat_distributed_checkpoint():
    from torch.distributed.checkpoint import state_dict as api

    model, options = nn.Linear(2, 1), api.StateDictOptions(flatten_optimizer_state_dict=True)
    opt, resumed = (of.build("adam", model.parameters()) for _ in "12")
    step(opt, list(model.parameters()), 1, 1)
    saved = api.get_optimizer_state_dict(model, opt, options=options)
    api.set_optimizer_state_dict(model, resumed, saved, options=options)
    assert resumed.state[model.bias]["step"] == 1


def test_a_chainer_override_stays_an_override(tmp_path):
    link, other = (chainer.links.Linear(1, 1) for _ in "12")
    opt, resumed = of.build("sgd", link), of.build("sgd", other)
    link.W.update_rule.hyperparam.lr, other.b.update_rule.hyperparam.lr = 0.01, 7.0
    of.save_state(opt, tmp_path / "state")
    of.load_state(resumed, tmp_path / "state")
    resumed.lr *= 0.5
    assert [param.update_rule.hyperparam.lr for param in (other.W, other.b)] == [0.01, 0.5]


def test_a_schedule_cannot_go_on_after_torchs_muon_has_had_the_run():
    params = weights(1, (2, 2))
    step(opt := of.build({"optimizer": "muon", "schedule": COSINE}, params), params, 1)
    (native := torch.optim.Muon(params)).load_state_dict(stored(opt))
    opt.load_state_dict(stored(native))
    step(native, params, 1)
    with pytest.raises(StateError, match="counts no steps"):
        opt.load_state_dict(stored(native))


@pytest.mark.parametrize("saved_after", [False, True])
def test_an_allowed_nan_is_applied_in_a_resumed_window(carry, saved_after):
    params, recipe = weights(1), {"optimizer": "sgd", "accumulate": 2, "nonfinite": "allow"}
    first, second = (torch.nan, 1) if saved_after else (1, torch.nan)
    step(opt := of.build(recipe, params), params, first)
    carry(opt, resumed := of.build(recipe, params))
    step(resumed, params, second)
    assert params[0].isnan()


def test_damage_anywhere_in_a_file_is_refused_or_harmless(tmp_path):
    params, path = {"w": np.ones(5000, "float32")}, tmp_path / "state"
    (opt := of.build("adam", params)).step({"w": np.linspace(1, 2, 5000, dtype="float32")})
    of.save_state(opt, path)
    clean, rng = path.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(clean[:8], "little")

    def flipped(position):
        return (
            clean[:position]
            + bytes([clean[position] ^ 1 << rng.randrange(8)])
            + clean[position + 1 :]
        )

    swapped = clean[:-16384] + clean[-8192:] + clean[-16384:-8192]
    in_data = [flipped(rng.randrange(header, len(clean))) for _ in range(50)]
    for damaged in (clean[:-8192] + bytes(8192), swapped, *in_data):
        path.write_bytes(damaged)
        with pytest.raises(StateError, match="damaged"):
            of.load_state(of.build("adam", params), path)
    for position in range(header):
        path.write_bytes(flipped(position))
        try:
            of.load_state(resumed := of.build("adam", params), path)
        except of.OptFactoryError:
            continue
        np.testing.assert_equal(resumed.state, opt.state)
        assert repr(resumed) == repr(opt)


def test_a_file_that_safetensors_could_not_read_is_not_written(tmp_path):
    from safetensors import SafetensorError, safe_open

    opt = of.build("adam", {f"{i}{'x' * 250_000}": np.ones(1) for i in range(100)})
    with pytest.raises(StateError, match="safetensors reads at most"):
        of.save_state(opt, tmp_path / "state")
    assert not list(tmp_path.iterdir())
    header = json.dumps({}).encode().ljust(file.MAX_HEADER_BYTES + 8)
    (tmp_path / "long").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(SafetensorError, match="too large"):
        safe_open(tmp_path / "long", "numpy")


@pytest.mark.parametrize(
    ("decay", "adapters"), [(0.1, True), (0.0, True), (0.1, False), (0.0, False)]
)
def test_a_stock_trainers_checkpoint_resumes(decay, adapters, tmp_path):
    import transformers

    def make_model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config).requires_grad_(not adapters)
        for layer in model.model.layers if adapters else ():
            layer.self_attn.q_proj.lora_A = nn.Linear(8, 2, bias=False)
            layer.self_attn.q_proj.lora_B = nn.Linear(2, 8, bias=False)
        return model

    def train(model, opt, steps):
        for seed in steps:
            torch.manual_seed(seed)
            for param in filter(lambda param: param.requires_grad, model.parameters()):
                param.grad = torch.randn_like(param)
            opt.step()

    settings = {"learning_rate": 0.01, "weight_decay": decay, "max_steps": 6, "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
    trainer = transformers.Trainer(theirs := make_model(), arguments)
    trainer.create_optimizer_and_scheduler(6)
    native, scheduler = trainer.optimizer, trainer.lr_scheduler
    native.register_step_post_hook(lambda *_: scheduler.step())
    train(theirs, native, range(3))
    opt = of.build(of.load_recipe(settings, dialect="huggingface"), ours := copy.deepcopy(theirs))
    opt.load_state_dict(stored(native))
    train(theirs, native, range(3, 6))
    train(ours, opt, range(3, 6))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_chainer_snapshot_of_a_longer_window_is_refused():
    link = chainer.links.Linear(2, 2)
    opt = of.build({"optimizer": "sgd", "accumulate": 3}, link)
    opt.update(lambda: chainer.functions.sum(link.W))
    chainer.serializers.save_npz(buffer := io.BytesIO(), opt)
    with pytest.raises(StateError, match="longer accumulation"):
        chainer.serializers.load_npz(io.BytesIO(buffer.getvalue()), of.build("sgd", link))


def test_a_transposed_weights_state_moves_in_pytorchs_layout(tmp_path):
    from transformers.pytorch_utils import Conv1D

    stored_in_out, linear = Conv1D(3, 3), nn.Linear(3, 3)
    stored_in_out.weight.grad = torch.arange(9.0).reshape(3, 3)
    (opt := of.build("sgd", stored_in_out, momentum=0.9)).step()
    of.save_state(opt, tmp_path / "state")
    for layer, expected in [
        (linear, stored_in_out.weight.grad.T),
        (stored_in_out, stored_in_out.weight.grad),
    ]:
        of.load_state(resumed := of.build("sgd", layer, momentum=0.9), tmp_path / "state")
        assert torch.equal(resumed.state[layer.weight]["momentum_buffer"], expected)


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_freed_state_is_neither_saved_nor_loaded(state_dtype, tmp_path):
    params = weights(1, 300)
    step(opt := of.build("adam", params, state_dtype=state_dtype), params, 1)
    shared = opt.state_dict()
    opt.state[params[0]]["exp_avg"].untyped_storage().resize_(0)
    for attempt in (
        opt.state_dict,
        lambda: of.save_state(opt, tmp_path / "state"),
        lambda: of.build("adam", params).load_state_dict(shared),
    ):
        with pytest.raises(of.OptFactoryError, match="freed"):
            attempt()
