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
