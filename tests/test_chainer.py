import copy

import numpy as np
import pytest
from arrays import assert_close, assert_same, chainer

import optfactory as of

F, L, hooks = chainer.functions, chainer.links, chainer.optimizer_hooks
X = np.random.default_rng(0).standard_normal((8, 4)).astype("float32")
Y = np.arange(8, dtype="int32") % 2


def model(lazy=False):
    np.random.seed(0)
    layers = L.Linear(None if lazy else 4, 5), F.tanh, L.Linear(5, 2)
    return L.Classifier(chainer.Sequential(*layers))


def weights(link):
    return {name: param.array for name, param in link.namedparams()}


def plain(link, opt):
    pass


def optimizer_hooks(link, opt):
    opt.add_hook(hooks.WeightDecay(0.1))
    opt.add_hook(hooks.GradientClipping(0.05))
    opt.add_hook(lambda o: link.predictor[0].b.array.__imul__(0.5), "shrink", timing="post")


def rule_hooks(link, opt):
    link.predictor[0].W.update_rule.add_hook(hooks.GradientHardClipping(-0.01, 0.01))
    opt.loss_scaling(scale=128)


def disabled(link, opt):
    link.predictor[0].disable_update()


def own_rate(link, opt):
    link.predictor[0].W.update_rule.hyperparam.lr = 0.3
    opt.hyperparam.momentum = 0.5


def foreign_rule(link, opt):
    link.predictor[0].W.update_rule = chainer.optimizers.AdaGrad().create_update_rule()


def static_loss_scale(link, opt):
    opt.loss_scaling(scale=1024)


def dynamic_loss_scale(link, opt):
    opt.loss_scaling(interval=2)
    opt.add_hook(hooks.WeightDecay(0.1))


def set_up_again(link, opt):
    opt.setup(link)


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [plain, optimizer_hooks, rule_hooks, disabled, own_rate, foreign_rule]
    + [static_loss_scale, dynamic_loss_scale, set_up_again],
)
def test_it_behaves_as_chainers_own_optimizer(prepare, lazy, engine):
    results = []
    for build in (
        lambda link: of.build("sgd", link, lr=0.1, momentum=0.9, engine=engine),
        lambda link: chainer.optimizers.MomentumSGD(0.1, 0.9).setup(link),
    ):
        link = model(lazy)
        opt = build(link)
        prepare(link, opt)
        for _ in range(5):
            opt.update(link, X, Y)
        results.append(weights(link))
        assert opt.t == link.predictor[2].W.update_rule.t == 5
    assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_missing_gradient_leaves_its_parameter_alone(hooked):
    link = chainer.ChainList(L.Linear(4, 1), L.Linear(4, 1), L.Linear(None, 1))
    opt = of.build("adamw", link, lr=0.1)
    if hooked:
        opt.add_hook(hooks.WeightDecay(0.1))
    before = link[1].W.array.copy()
    for _ in range(2):
        opt.update(lambda: F.sum(link[0](X)))
    assert (link[1].W.array == before).all()
    opt.update(lambda: F.sum(link[1](X) + link[2](X)))
    assert [layer.W.update_rule.t for layer in link] == [2, 1, 1]


def trainer(link, opt, iterations, out):
    batches = chainer.iterators.SerialIterator(list(zip(X, Y, strict=True)), 4, shuffle=False)
    updater = chainer.training.StandardUpdater(batches, opt)
    return chainer.training.Trainer(updater, (iterations, "iteration"), out=out)


def test_the_trainer_shifts_and_observes_the_rate(tmp_path):
    results = []
    for build in (
        lambda link: of.build("adam", link, convention="chainer", alpha=0.1),
        lambda link: chainer.optimizers.Adam(0.1).setup(link),
    ):
        link = model()
        opt = build(link)
        run = trainer(link, opt, 6, tmp_path)
        run.extend(chainer.training.extensions.ExponentialShift("alpha", 0.5))
        run.extend(chainer.training.extensions.observe_lr())
        run.run()
        assert opt.alpha == 0.1 * 0.5**6
        results.append(weights(link))
    assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_trainer_snapshot_resumes_exactly(tmp_path, lazy):
    recipe = {
        "optimizer": {"name": "nadam", "lr": 0.1},
        "schedule": {"name": "cosine", "total_steps": 5},
        "groups": [{"max_ndim": 1, "lr_scale": 0.5}],
        "accumulate": 2,
    }
    whole, resumed = model(lazy), model(lazy)
    run = trainer(whole, of.build(recipe, whole), 8, tmp_path)
    run.extend(
        chainer.training.extensions.snapshot(filename="s{.updater.iteration}"),
        trigger=(3, "iteration"),
    )
    run.run()
    run = trainer(resumed, of.build(recipe, resumed), 8, tmp_path)
    chainer.serializers.load_npz(tmp_path / "s3", run)
    run.run()
    assert_same(weights(resumed), weights(whole))


def test_a_deep_copy_goes_on_alone():
    link = model()
    opt = of.build("adam", link)
    opt.update(link, X, Y)
    other = copy.deepcopy(opt)
    other.update(other.target, X, Y)
    assert link.predictor[0].W.update_rule.t == 1
    opt.update(link, X, Y)
    assert_same(weights(other.target), weights(link))


def test_a_parameter_can_update_itself_and_shows_its_groups_values():
    link = L.Linear(1, 1, initialW=1.0)
    opt = of.build({"optimizer": "sgd", "groups": [{"match": "W", "lr_scale": 0.5}]}, link)
    opt.lr = 0.2
    link.W.grad = np.ones((1, 1), "float32")
    link.W.update()
    assert link.W.update_rule.hyperparam.lr == 0.1
    assert link.W.array[0, 0] == np.float32(0.9)
    with pytest.raises(of.OptFactoryError, match="lr"):
        opt.lr = -1


def test_tied_links_get_one_update():
    shared = L.Linear(1, 1, nobias=True, initialW=0.0)
    link = chainer.Chain(a=shared, b=shared.copy("share"))
    link.b.W = link.a.W
    opt = of.build("sgd", link)
    shared.W.grad = np.ones((1, 1), "float32")
    opt.update()
    assert shared.W.array[0, 0] == -1


def test_chainers_own_strided_backward_works_on_current_numpy():
    x = chainer.Variable(np.ones(4, "float32"))
    F.sum(F.as_strided(x, (2, 2), (1, 1), 0)).backward()
    assert x.grad.tolist() == [1, 2, 1, 0]


@pytest.mark.parametrize("name", ["eta", "weight_decay_rate"])
def test_writing_another_formulas_hyperparameter_names_the_convention(name):
    with pytest.raises(of.OptFactoryError, match="convention='chainer'"):
        setattr(of.build("adam", model()), name, 0.5)
    opt = of.build("adam", model(), convention="chainer")
    setattr(opt, name, 0.5)
    assert getattr(opt.hyperparam, name) == 0.5


def test_a_loss_scale_may_be_a_numpy_number():
    link = L.Bias(shape=(2,))
    opt = of.build("sgd", link)
    link.cleargrads()
    F.sum(link(np.ones((1, 2), "float32"))).backward(loss_scale=np.float32(8))
    opt.update()
    assert link.b.array.tolist() == [-1, -1]


def test_without_a_link_it_is_bound_at_setup():
    recipe = {"optimizer": "adam", "groups": [{"kind": "linear", "match": "*.b", "lr_scale": 0.5}]}
    late, early = model(), model()
    opt = of.build(recipe, backend="chainer")
    opt.alpha = 0.1
    assert of.current_lr(opt) == opt.hyperparam.alpha == 0.1
    opt = copy.deepcopy(opt)
    assert opt.setup(late) is opt
    for each in (opt, of.build(recipe, early, lr=0.1)):
        each.update(each.target, X, Y)
    assert_same(weights(late), weights(early))


def test_what_needs_a_link_asks_for_setup(tmp_path):
    opt = of.build("adam", backend="chainer")
    for call in (
        opt.update,
        lambda: of.save_state(opt, tmp_path / "state.safetensors"),
        lambda: chainer.serializers.save_npz(tmp_path / "state.npz", opt),
    ):
        with pytest.raises(of.OptFactoryError, match=r"setup\(link\)"):
            call()


GRAVES = {"lr": 1e-4, "rho": 0.95, "momentum": 0.9, "eps": 1e-4}
NATIVE = {
    "SGD": {"name": "sgd"},
    "MomentumSGD": {"name": "sgd", "momentum": 0.9},
    "CorrectedMomentumSGD": {"name": "sgd", "momentum": 0.9, "lr": 0.01, "convention": "torch"},
    "NesterovAG": {"name": "sgd", "momentum": 0.9, "nesterov": True},
    "Adam": {"name": "adam"},
    "AdamW": {"name": "adamw"},
    "AMSGrad": {"name": "adam", "amsgrad": True},
    "AdaDelta": {"name": "adadelta"},
    "AdaGrad": {"name": "adagrad"},
    "RMSprop": {"name": "rmsprop"},
    "RMSpropGraves": {"name": "rmsprop", "centered": True, "eps_inside_sqrt": True, **GRAVES},
}


def like(native, link, **keys):
    return of.build({"optimizer": {"convention": "chainer"} | NATIVE[native], **keys}, link)


def trained(opt, steps):
    for _ in range(steps):
        opt.update(opt.target, X, Y)
    return opt


def resumed(saved, opt, path):
    for source, target in [(saved.target, opt.target), (saved, opt)]:
        chainer.serializers.save_npz(path, source)
        chainer.serializers.load_npz(path, target)
    return opt


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize(("steps", "lazy"), [(0, False), (0, True), (3, False), (3, True)])
def test_chainers_own_optimizer_goes_on_from_a_snapshot(native, steps, lazy, tmp_path):
    ours = trained(like(native, model(lazy)), steps)
    theirs = getattr(chainer.optimizers, native)().setup(model(lazy))
    again = like(native, model(lazy))
    for opt in (theirs, again):
        resumed(ours, opt, tmp_path / "saved.npz")
    for opt in (ours, theirs, again):
        np.random.seed(1)
        assert trained(opt, 3).t == steps + 3
    assert_close(weights(theirs.target), weights(ours.target), rtol=0, atol=1e-6)
    assert_same(weights(again.target), weights(ours.target))


@pytest.mark.parametrize("native", ["Adam", "RMSpropGraves"])
@pytest.mark.parametrize(
    "keys", [{"wrap": "ema"}, {"state_dtype": "bfloat16"}, {"state_dtype": "int8"}]
)
def test_a_snapshot_of_more_than_chainer_keeps_serves_both(native, keys, tmp_path):
    ours = trained(like(native, model(), **keys), 3)
    theirs = trained(getattr(chainer.optimizers, native)().setup(model()), 1)
    again = like(native, model(), **keys)
    for opt in (theirs, again):
        trained(resumed(ours, opt, tmp_path / "saved.npz"), 1)
    assert_close(weights(theirs.target), weights(trained(ours, 1).target), rtol=0, atol=1e-6)
    with of.eval_weights(trained(ours, 1)), of.eval_weights(trained(again, 1)):
        assert_same(weights(again.target), weights(ours.target))


def test_chainers_own_trainer_resumes_a_snapshot_with_a_frozen_layer(tmp_path):
    whole, other = model(), model()
    opt = like("Adam", whole, groups=[{"match": "predictor.0.*", "frozen": True}])
    run = trainer(whole, opt, 6, tmp_path)
    run.extend(chainer.training.extensions.snapshot(), trigger=(3, "iteration"))
    run.run()
    with np.load(tmp_path / "snapshot_iter_3") as saved:
        assert not [key for key in saved if "exp_avg" in key]
    run = trainer(other, chainer.optimizers.Adam().setup(other), 6, tmp_path)
    chainer.serializers.load_npz(tmp_path / "snapshot_iter_3", run)
    other.predictor[0].disable_update()
    run.run()
    assert_close(weights(other), weights(whole), rtol=0, atol=1e-6)
