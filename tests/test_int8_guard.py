"""An int8 `state_dict` has plain groups, and torch.optim still cannot train on its codes."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as api

import optfactory as of
from optfactory import optim
from optfactory.errors import StateError


def stepped(build):
    model = torch.nn.Linear(4, 3)
    opt = build(model)
    model(torch.ones(4)).sum().backward()
    opt.step()
    return model, opt


def through_a_file(saved):
    torch.save({"opt": saved}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["opt"]


@pytest.mark.parametrize("passed", [lambda x: x, copy.deepcopy, through_a_file])
def test_the_groups_are_as_with_float_state(passed):
    model, opt = stepped(lambda x: of.build("adamw", x, state_dtype="int8"))
    saved = passed(opt.state_dict())
    assert saved["param_groups"] == opt.state_dict()["param_groups"]
    assert saved["param_groups"][0].keys() == of.build("adamw", model).param_groups[0].keys()
    with pytest.raises(TypeError if passed is through_a_file else StateError):
        torch.optim.AdamW(model.parameters()).load_state_dict(saved)
    saved["param_groups"][0]["capturable"] = torch.zeros(2)  # As release 0.1.0 saved it.
    opt.load_state_dict(saved)
    assert "capturable" not in opt.param_groups[0]


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adagrad"])
@pytest.mark.parametrize("full", [False, True])
def test_torch_optim_takes_no_step_from_get_state_dict(name, full):
    def build(model):
        if full:
            return of.build(name, model, state_dtype="int8")
        return getattr(optim, name)([{"params": model.parameters(), "state_dtype": "int8"}])

    model, opt = stepped(build)
    options = api.StateDictOptions(full_state_dict=full)
    saved = api.get_optimizer_state_dict(model, opt, options=options)
    assert not saved["param_groups"][0].get("capturable")
    api.set_optimizer_state_dict(model, opt, copy.deepcopy(saved), options=options)
    assert not opt.param_groups[0].get("differentiable")
    (native := getattr(torch.optim, name)(model.parameters())).step()
    before = model.weight.clone()
    with pytest.raises((AssertionError, RuntimeError, KeyError), match="autograd|param_groups"):
        api.set_optimizer_state_dict(model, native, saved, options=options)
        native.step()
    assert torch.equal(model.weight, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_takes_the_dict_or_the_optimizer(tmp_path):
    model, opt = stepped(lambda x: of.build("adamw", x, state_dtype="int8"))
    dcp.async_save({"opt": opt.state_dict()}, checkpoint_id=tmp_path, no_dist=True).result()
    dcp.load(
        {"opt": (resumed := of.build("adamw", model, state_dtype="int8"))}, checkpoint_id=tmp_path
    )
    torch.testing.assert_close(resumed.state_dict()["state"], opt.state_dict()["state"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("saved", "loading"), [("int8", "float32"), ("int8", "bfloat16"), ("bfloat16", "float32")]
)
def test_codes_that_a_distributed_checkpoint_has_cast_are_refused(saved, loading, tmp_path):
    model, opt = stepped(lambda x: of.build("rmsprop", x, centered=True, state_dtype=saved))
    dcp.save(api.get_optimizer_state_dict(model, opt), checkpoint_id=tmp_path)
    other = of.build("rmsprop", model, centered=True, state_dtype=loading)
    dcp.load(found := api.get_optimizer_state_dict(model, other), checkpoint_id=tmp_path)
    with pytest.raises(StateError, match=f"state_dtype='{saved}'"):
        api.set_optimizer_state_dict(model, other, found)
    assert not of.get_slot(other, model.weight, "square_avg").any()
    other.load_state_dict(opt.state_dict())
    slots = [of.get_slot(x, model.weight, "square_avg") for x in (other, opt)]
    torch.testing.assert_close(*slots, rtol=0.02, atol=0)


def test_codes_that_torch_optim_has_cast_are_refused():
    model, opt = stepped(lambda x: of.build("adamw", x, state_dtype="int8"))
    (native := torch.optim.AdamW(model.parameters())).load_state_dict(dict(opt.state_dict()))
    with pytest.raises(StateError, match="have been cast"):
        opt.load_state_dict(native.state_dict())
