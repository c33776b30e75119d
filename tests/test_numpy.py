import copy

import numpy as np
import pytest

import optfactory as of


def test_hyperparameters_are_attributes_under_any_spelling():
    params = {"w": np.zeros(2)}
    opt = of.build("adam", params)
    opt.learning_rate, opt.betas = 0.5, (0.8, 0.9)
    opt.step({"w": np.ones(2)})
    assert (opt.lr, opt.beta1, opt.betas) == (0.5, 0.8, (0.8, 0.9))
    np.testing.assert_allclose(params["w"], -0.5, rtol=1e-7)
    with pytest.raises(of.OptFactoryError, match="weight_decay"):
        opt.weight_deacy = 0.1


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": np.ones(2), "bb": np.ones(2)}, "Did you mean 'b'"),
        ({"a": np.ones(2), "b": np.ones(3)}, r"shape \(3,\)"),
        ({"a": np.ones(2), "b": [1, 1]}, "a list"),
        ({"a": np.ones(2), "b": np.ones(2, complex)}, "complex"),
        ([np.ones(2)], "dict"),
    ],
)
def test_bad_gradients_change_nothing(grads, message, engine):
    params = {"a": np.zeros(2), "b": np.zeros(2, "float32")}
    opt = of.build("adam", params, engine=engine)
    with pytest.raises(of.OptFactoryError, match=message):
        opt.step(grads)
    assert not params["a"].any()
    assert opt.state["a"]["step"] == 0


def test_one_array_under_two_names_gets_one_update_from_the_summed_gradient():
    shared = np.zeros(1)
    opt = of.build("adam", {"a": shared, "b": shared}, lr=1, eps=0)
    opt.step({"a": np.array([1.0]), "b": np.array([-3.0])})
    assert shared[0] == pytest.approx(1)
    assert list(opt.state) == ["a"]


def test_a_replaced_array_is_followed_and_a_copy_goes_on_alone():
    params = {"w": np.zeros(2)}
    opt = of.build("sgd", params)
    opt.step({"w": np.ones(2)})
    old, params["w"] = params["w"], np.zeros(2, "float32")
    other_params, other = copy.deepcopy((params, opt))
    opt.step({"w": np.ones(2)})
    other.step({"w": np.full(2, 5)})
    assert (old[0], params["w"][0], other_params["w"][0]) == (-1, -1, -5)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_an_array_made_read_only_is_refused_with_nothing_changed(engine):
    params = {"a": np.zeros(2), "b": np.zeros(2)}
    opt = of.build("sgd", params, engine=engine)
    grads = {"a": np.ones(2), "b": np.ones(2)}
    opt.step(grads)
    params["b"].flags.writeable = False
    with pytest.raises(of.OptFactoryError, match="'b' is read-only"):
        opt.step(grads)
    assert params["a"][0] == params["b"][0] == -1


class Foreign:
    """Another library's array."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize("as_param", [np.asarray, lambda values: values.view(np.matrix)])
@pytest.mark.parametrize("as_grad", [lambda values: values.view(np.matrix), Foreign])
def test_other_kinds_of_array_give_the_plain_result(engine, as_param, as_grad):
    params = {"w": as_param(np.zeros((2, 2)))}
    opt = of.build({"optimizer": "adam", "clip": 100}, params, engine=engine)
    opt.step({"w": as_grad(np.array([[1.0, 2.0], [-2.0, 4.0]]))})
    assert of.grad_norm(opt) == 5
    np.testing.assert_allclose(params["w"], [[-1e-3, -1e-3], [1e-3, -1e-3]], rtol=1e-7)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_read_only_state_is_copied_and_never_written(engine):
    params, memory = {"w": np.zeros(2)}, bytes(16)
    opt = of.build("adam", params, engine=engine)
    opt.step({"w": np.ones(2)})
    state = opt.state["w"]
    state.update(exp_avg=np.frombuffer(memory), exp_avg_sq=np.zeros(2), step=state["step"] * 0)
    opt.step({"w": np.ones(2)})
    assert not any(memory)
    np.testing.assert_allclose(params["w"], -2e-3, rtol=1e-7)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_a_parameter_that_became_a_scalar_changes_nothing(engine):
    params = {"a": np.zeros(2), "b": np.zeros(())}
    opt = of.build("adam", params, engine=engine)
    params["b"] = params["b"] + 1
    with pytest.raises(of.OptFactoryError, match="0-d array"):
        opt.step({"a": np.ones(2), "b": np.ones(())})
    assert not params["a"].any()


@pytest.mark.parametrize("share", [np.ones(2), np.ones(3), 1.0])
def test_tied_gradients_are_not_broadcast(share):
    weight = np.zeros((2, 2))
    with pytest.raises(of.OptFactoryError, match="one shape"):
        of.build("sgd", {"a": weight, "b": weight}).step({"a": np.ones((2, 2)), "b": share})
    assert not weight.any()


@pytest.mark.parametrize("name", ["adafactor", "soap", "galore"])
def test_a_matrix_rule_takes_a_scalar_whose_gradient_is_clipped_by_value(name):
    clipped, plain = np.array(1.0), np.array(1.0)
    opt = of.build({"optimizer": name, "clip": {"value": 0.1}}, {"w": clipped})
    reference = of.build(name, {"w": plain})
    for grad in 3.0, -0.05, -2.0:
        opt.step({"w": np.array(grad)})
        reference.step({"w": np.array(np.clip(grad, -0.1, 0.1))})
    assert clipped == plain != 1
