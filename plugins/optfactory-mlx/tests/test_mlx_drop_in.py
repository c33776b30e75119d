"""An optimizer built as MLX's own are: with no target, and with MLX's schedules."""

import copy
import os
from functools import partial

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

import optfactory as of

RATE = optimizers.join_schedules(
    [optimizers.linear_schedule(0.0, 0.1, 2), optimizers.cosine_decay(0.1, 4)], [2]
)
ours = partial(of.build, "sgd", backend="mlx")


def train(model, opt, steps, compiled=False):
    def step(x):
        opt.update(model, nn.value_and_grad(model, lambda: model(x).square().mean())()[1])

    if compiled:
        state = [model.state, opt.state]
        step = mx.compile(step, inputs=state, outputs=state)
    for _ in range(steps):
        step(mx.ones((1, 3)))
    return mx.concatenate([x.flatten() for _, x in sorted(tree_flatten(model.parameters()))])


def new_model():
    mx.random.seed(0)
    return nn.Linear(3, 2)


def test_it_binds_at_the_first_update_and_follows_a_schedule():
    found = [
        train(new_model(), x(learning_rate=RATE, momentum=0.5), 5) for x in (ours, optimizers.SGD)
    ]
    assert mx.allclose(*found, atol=1e-6)


def test_a_compiled_step_binds_it_and_takes_a_state_that_was_assigned_before():
    model, first, second = new_model(), *(ours(lr=RATE, momentum=0.5) for _ in range(2))
    expected = train(new_model(), optimizers.SGD(RATE, momentum=0.5), 5)
    mx.enable_compile()
    try:
        train(model, first, 3, compiled=True)
        second.state = tree_unflatten(tree_flatten(first.state))
        assert of.current_lr(second) == pytest.approx(RATE(mx.array(3)).item())
        assert mx.allclose(train(model, second, 2, compiled=True), expected, atol=1e-6)
    finally:
        if "MLX_DISABLE_COMPILE" in os.environ:
            mx.disable_compile()


def test_an_early_state_that_does_not_fit_is_refused():
    opt, model = ours(momentum=0.5), new_model()
    opt.state = ours(nn.Linear(1, 1), momentum=0.5).state
    for _ in range(2):
        with pytest.raises(of.OptFactoryError, match="does not fit"):
            opt.update(model, model.parameters())
    opt.state = ours(model, momentum=0.5, lr=0.25).state
    opt.update(model, model.parameters())
    assert mx.allclose(model.weight, 0.75 * new_model().weight)


def test_numbers_are_set_early_and_files_need_init(tmp_path):
    opt = copy.deepcopy(ours(momentum=0.5))
    opt.learning_rate = 0.25
    with pytest.raises(of.OptFactoryError, match=r"opt.init\(model\)"):
        of.save_state(opt, tmp_path / "state")
    opt.init(new_model())
    assert list(of.engine_report(opt)) == ["weight", "bias"]
    assert of.current_lr(opt) == 0.25


def test_each_of_several_optimizers_takes_its_share():
    def several(sgd):
        parts = [sgd(learning_rate=rate, momentum=0.5) for rate in (0.1, RATE)]
        return optimizers.MultiOptimizer(parts, [lambda name, _: name == "bias"])

    opt = several(ours)
    assert mx.allclose(
        *(train(new_model(), x, 4) for x in (opt, several(optimizers.SGD))), atol=1e-6
    )
    assert list(of.engine_report(opt.optimizers[0])) == ["bias"]
