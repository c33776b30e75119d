"""One small training problem, which each tool and each recipe runs from the same start."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
from ruamel.yaml import YAML
from torch import nn

import optfactory as of

HERE = Path(__file__).parent
EPOCHS, STEPS_PER_EPOCH = 8, 3
UPDATES = EPOCHS * STEPS_PER_EPOCH
# A metric for each epoch. It rises, falls and ties, so that both directions see a plateau.
METRICS = [0.5, 0.6, 0.6, 0.55, 0.4, 0.7, 0.65, 0.3]


class Toy(nn.Module):
    """Has each sort of parameter that some tool spares from weight decay."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1, 3))
        self.embed = nn.Embedding(5, 3)
        self.encoder = nn.Linear(3, 3)
        self.ln_1, self.bn1, self.rms = nn.LayerNorm(3), nn.BatchNorm1d(3), nn.RMSNorm(3)
        self.final_norm = nn.GroupNorm(1, 3)
        self.encoder_head = nn.Linear(3, 2)
        self.to(dtype)
        self.encoder.weight._no_weight_decay = True
        for number, param in enumerate(self.parameters()):
            param.data.copy_(wave(param, number))

    def no_weight_decay(self):
        return {"pos_embed"}

    def forward(self, batch, **unused):
        """A quartic bowl that moves with the batch. Every third batch is steep, to be clipped."""
        number = int(torch.as_tensor(batch).flatten()[0])
        bowls = [(p - wave(p, 7 * number + i)) ** 4 for i, p in enumerate(self.parameters())]
        return sum(bowl.sum() for bowl in bowls) * (0.4 if number % 3 == 0 else 0.01)


def wave(like, phase):
    return torch.cos(torch.arange(like.numel(), dtype=like.dtype) + phase).reshape(like.shape)


def fingerprint(arrays):
    """A number that changes when any weight does."""
    flat = np.concatenate([np.ravel(array) for array in arrays])
    return float(flat @ (2 + np.cos(np.arange(flat.size))))


class Trace:
    """The rate of each update, the weights after it, and each parameter's decay."""

    def __init__(self, model):
        self.model, self.rates, self.weights, self.decays = model, [], [], {}

    def watch(self, optimizer):
        optimizer.register_step_post_hook(self.after_step)
        return self

    def after_step(self, optimizer, *_):
        decays = {p: g.get("weight_decay") for g in optimizer.param_groups for p in g["params"]}
        named = self.model.named_parameters()
        self.decays = {name: decays[p] for name, p in named if p.requires_grad}
        self.add(optimizer.param_groups[0]["lr"])

    def add(self, rate):
        self.rates.append(float(rate))
        self.weights.append(fingerprint(p.detach().numpy() for p in self.model.parameters()))

    def to_dict(self):
        decayed = [name for name, decay in self.decays.items() if decay]
        return {"rates": self.rates, "weights": self.weights, "decayed": decayed}


def load(config, **arguments):
    """Load a config for this problem. Its cautions have tests of their own."""
    with warnings.catch_warnings(action="ignore", category=of.OptFactoryWarning):
        return of.load_recipe(config, **{"steps_per_epoch": STEPS_PER_EPOCH, **arguments})


def train(recipe, model=None, finish=lambda optimizer: None):
    """Run a recipe, reporting a metric after each epoch if it follows one."""
    from optfactory.backends.pytorch.targets import describe
    from optfactory.recipe.groups import assign_groups

    model = model or Toy()
    optimizer, trace = of.build(recipe, model, engine="array"), Trace(model)
    infos = describe(model)
    for info, group in zip(infos, assign_groups(recipe, infos), strict=True):
        trace.decays[info.name] = group and group.optimizer.options.get("weight_decay")
    follows_metric = any(spec.schedule.report for spec in recipe.schedules.values())
    for update in range(UPDATES):
        rate = of.current_lr(optimizer)
        for batch in range(update * recipe.accumulate, (update + 1) * recipe.accumulate):
            model.zero_grad()
            model(batch).backward()
            optimizer.step()
        trace.add(rate)
        epoch, done = divmod(update, STEPS_PER_EPOCH)
        if follows_metric and done == STEPS_PER_EPOCH - 1:
            of.report_metric(optimizer, METRICS[epoch])
    finish(optimizer)
    return trace.to_dict()


def assert_same(ours, theirs, rtol=1e-9, atol=1e-9):
    np.testing.assert_allclose(ours["rates"], theirs["rates"], rtol=rtol, atol=1e-15)
    assert ours["decayed"] == theirs["decayed"]
    np.testing.assert_allclose(ours["weights"], theirs["weights"], rtol=0, atol=atol)
    assert abs(theirs["weights"][-1] - theirs["weights"][0]) > 100 * atol


def cases(dialect):
    """The configs written in a tool's style, by name."""
    return YAML(typ="safe").load(HERE / "cases" / f"{dialect}.yaml")


def recorded(dialect):
    """What the tool did with each of those configs."""
    return json.loads((HERE / "recorded" / f"{dialect}.json").read_text())["cases"]


def save_record(dialect, version, script, results):
    def brief(result):
        return {
            key: [float(f"{v:.13g}") if isinstance(v, float) else v for v in values]
            for key, values in result.items()
        }

    head = {"version": version, "torch": torch.__version__, "script": Path(script).name}
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(brief(v))}" for k, v in results.items())
    text = f'{json.dumps(head)[:-1]}, "cases": {{\n{lines}\n}}}}\n'
    (HERE / "recorded" / f"{dialect}.json").write_text(text)
