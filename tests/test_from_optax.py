"""The rows of docs/from-optax.md's tables, against Optax. The page's own examples run the rest."""

import jax
import numpy as np
import optax
import pytest
import torch

import optfactory as of

STEPS = 12
RATE = optax.cosine_decay_schedule(0.1, 10)
COSINE = {"schedule": {"name": "cosine", "total_steps": 10}}
RMSPROP = {"name": "rmsprop", "convention": "optax", "learning_rate": 0.03}


def adamw(rate=0.1, **arguments):
    return optax.adamw(rate, weight_decay=0.1, **arguments)


def labelled(main, rest):
    return optax.multi_transform({"main": main, "rest": rest}, {"weight": "main", "bias": "rest"})


def bias(**settings):
    return {"groups": [{"match": "bias", **settings}]}


def schedule(name, **arguments):
    return {"schedule": {"name": name, **arguments}}


ROWS = {
    "clip_by_global_norm": (
        optax.chain(optax.clip_by_global_norm(2.0), adamw()),
        {"clip": {"norm": 2, "eps": 0}},
    ),
    "clip": (optax.chain(optax.clip(0.5), adamw()), {"clip": {"value": 0.5}}),
    "mask": (adamw(mask={"weight": True, "bias": False}), bias(weight_decay=0)),
    "MultiSteps": (
        optax.MultiSteps(optax.chain(optax.clip(0.5), adamw(RATE)), 3),
        {"accumulate": 3, "clip": {"value": 0.5}, **COSINE},
    ),
    "apply_if_finite": (
        optax.apply_if_finite(adamw(RATE), 2),
        {"nonfinite": "skip", "max_skips": 2, **COSINE},
    ),
    "warmup_cosine_decay_schedule": (
        adamw(optax.warmup_cosine_decay_schedule(0.02, 0.1, 3, 10, 0.01)),
        schedule("cosine", warmup_from=0.02, warmup_steps=3, total_steps=10, min_lr=0.01),
    ),
    "cosine_decay_schedule": (
        adamw(optax.cosine_decay_schedule(0.1, 10, 0.2)),
        schedule("cosine", total_steps=10, min_lr=0.02),
    ),
    "linear_schedule": (
        adamw(optax.linear_schedule(0.1, 0.01, 10)),
        schedule("linear", total_steps=10, min_lr=0.01),
    ),
    "exponential_decay": (
        adamw(optax.exponential_decay(0.1, 4, 0.5)),
        schedule("exponential", decay_steps=4, gamma=0.5),
    ),
    "a label's factor": (
        labelled(adamw(RATE), adamw(lambda t: 0.3 * RATE(t))),
        COSINE | bias(lr_scale=0.3),
    ),
    "a label's own rate": (
        labelled(adamw(RATE), optax.rmsprop(lambda t: 0.3 * RATE(t))),
        COSINE | bias(optimizer=RMSPROP),
    ),
    "set_to_zero": (labelled(adamw(), optax.set_to_zero()), bias(frozen=True)),
    "set_to_zero after clipping": (
        optax.chain(optax.clip_by_global_norm(2.0), labelled(adamw(), optax.set_to_zero())),
        {"clip": {"norm": 2, "eps": 0}, **bias(lr_scale=0)},
    ),
}


@pytest.mark.filterwarnings("ignore::optfactory.OptFactoryWarning")
@pytest.mark.parametrize("row", ROWS)
def test_a_row_gives_optaxs_run(row):
    tx, sections = ROWS[row]
    rng, model = np.random.default_rng(0), torch.nn.Linear(3, 2)
    optimizer = {"name": "adamw", "convention": "optax", "learning_rate": 0.1, "weight_decay": 0.1}
    opt = of.build({"optimizer": optimizer, **sections}, model, engine="array")
    params = {name: rng.normal(size=p.shape).astype("f") for name, p in model.named_parameters()}
    model.load_state_dict({name: torch.tensor(array) for name, array in params.items()})
    state, update = tx.init(params), jax.jit(tx.update)
    for index in range(STEPS):
        grads = {name: rng.normal(size=x.shape).astype("f") for name, x in params.items()}
        if row == "apply_if_finite" and index in (3, 4):
            grads["bias"][0] = np.nan
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for name, param in model.named_parameters():
            param.grad = torch.tensor(grads[name])
        opt.step()
    for name, param in model.named_parameters():
        np.testing.assert_allclose(param.detach(), params[name], rtol=0, atol=1e-5)
