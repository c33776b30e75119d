"""Ordinary actions in a seeded random order, with a save and a resume at any moment.

Three runs take the same actions: an unbroken one, one that is resumed again and again, and
torch.optim's, with its schedule, clipping and accumulation written out by hand.
"""

import copy
import io
import random

import pytest
import torch

import optfactory as of

SHAPES = {"a": (3, 3), "b": (3, 3), "c": (3,), "d": (3,), "e": (3, 3), "f": (3,), "lazy": (2, 3)}
RULES = [
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.0, "dampening": 0.5}),
    ("AdamW", {}),
    ("Adam", {"amsgrad": True}),
    ("NAdam", {}),
    ("RMSprop", {"momentum": 0.5}),
]
LR, TOTAL, CLIP = 0.05, 40, 2.0
ACTIONS = {
    **{"step": 12, "overflow": 1, "flush": 1, "freeze": 1, "unfreeze": 2, "add": 1, "move": 2},
    **{"edit": 2, "materialise": 1, "cast": 1, "overwrite": 1, "note": 1, "resume": 5},
}


class Plan:
    """What a seed decides before the first action."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rule, self.options = RULES[seed % len(RULES)]
        self.accumulate = rng.choice([1, 2, 3])
        self.scheduled, self.clips, self.named, self.compact = (rng.random() < 0.5 for _ in "1234")
        self.compact &= seed % 3 == 2
        self.dtypes = [torch.float32, torch.bfloat16 if self.compact else torch.float64]
        self.engine = "auto" if self.rule == "AdamW" and not self.clips else "array"
        self.recipe = {
            "optimizer": {"name": self.rule, "convention": "torch", "lr": LR, **self.options},
            "schedule": {"name": "linear", "total_steps": TOTAL} if self.scheduled else None,
            "clip": CLIP if self.clips else None,
            "accumulate": self.accumulate,
            "state_dtype": rng.choice(["bfloat16", "int8"]) if self.compact else "float32",
        }


def values(name, seed):
    generator = torch.Generator().manual_seed(seed * 256 + ord(name[0]))
    return torch.randn(SHAPES[name], generator=generator, dtype=torch.float64)


class Run:
    """`layout` holds each group's names, for building the optimizer again."""

    def __init__(self, plan):
        self.plan, self.dtype = plan, torch.float32
        self.params = {name: torch.nn.Parameter(values(name, 0).float()) for name in "abcdef"}
        self.params["lazy"] = torch.nn.UninitializedParameter()
        self.params["d"].requires_grad_(False)
        self.layout = [["a", "c", "lazy"], ["b", "d"]]
        self.opt = self.build([self.group(self.layout[0]), self.group(self.layout[1], lr=LR / 5)])
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)

    def build(self, groups):
        return of.build(self.plan.recipe, groups, engine=self.plan.engine)

    def group(self, names, **keys):
        pairs = [(name, self.params[name]) for name in names]
        return {"params": pairs if self.plan.named else [param for _, param in pairs], **keys}

    def ready(self):
        return {k: p for k, p in self.params.items() if not torch.nn.parameter.is_lazy(p)}

    def step(self, seed, absent, overflow=False):
        scale = float(self.scaler.scale(torch.ones(())))
        for name, param in self.ready().items():
            if param.requires_grad and name not in absent:
                param.grad = values(name, seed).to(param.dtype) * scale
        if overflow:
            self.params["a"].grad[0, 0] = torch.inf
        self.update(overflow)
        self.scaler.update()
        for param in self.params.values():
            param.grad = None

    def update(self, overflow):
        self.scaler.step(self.opt)

    def flush(self):
        of.flush(self.opt)

    def freeze(self, name, frozen):
        if name in self.ready():
            self.params[name].requires_grad_(not frozen)

    def add(self, name, keys):
        self.opt.add_param_group(self.group([name], **keys))
        self.layout.append([name])

    def move(self, source, position, target):
        self.layout[target].append(self.layout[source].pop(position))
        groups = self.opt.param_groups
        groups[target]["params"].append(groups[source]["params"].pop(position))

    def edit(self, index, key, value):
        self.opt.param_groups[index][key] = value

    def materialise(self):
        if "lazy" not in self.ready():
            self.params["lazy"].materialize(SHAPES["lazy"], dtype=self.dtype)
            self.overwrite("lazy", 0)

    def cast(self, dtype):
        self.dtype = dtype
        for param in self.ready().values():
            param.data = param.data.to(dtype)

    def overwrite(self, name, seed):
        if name in self.ready():
            self.params[name].data.copy_(values(name, seed))

    def note(self, seed):
        self.opt.state[self.params["a"]]["mine"] = values("a", seed).float()
        self.opt.state["mine"] = {"seed": seed}

    def resume(self, path):
        """Go on with new parameters and a new optimizer, which knows only the groups' members."""
        if path:
            of.save_state(self.opt, path)
        else:
            torch.save(self.opt.state_dict(), file := io.BytesIO())
        self.params = copy.deepcopy(self.params)
        self.opt = self.build(list(map(self.group, self.layout)))
        if path:
            of.load_state(self.opt, path)
        else:
            self.opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


class Reference(Run):
    def __init__(self, plan):
        super().__init__(plan)
        self.updates, self.window, self.spoilt = 0, [], False

    def build(self, groups):
        return getattr(torch.optim, self.plan.rule)(groups, lr=LR, **self.plan.options)

    def group(self, names, **keys):
        return {"params": [self.params[name] for name in names], **keys}

    def update(self, overflow):
        self.scaler.unscale_(self.opt)
        held = [param for group in self.opt.param_groups for param in group["params"]]
        self.window.append({param: param.grad for param in held if param.grad is not None})
        self.spoilt |= overflow
        if len(self.window) == self.plan.accumulate:
            self.flush()

    def flush(self):
        window, spoilt, self.window, self.spoilt = self.window, self.spoilt, [], False
        if spoilt or not window:
            return
        moved = [p for p in self.params.values() if any(p in grads for grads in window)]
        for param in moved:
            total = sum(grads[param].to(param.dtype) for grads in window if param in grads)
            param.grad = total / len(window)
        if self.plan.clips:
            torch.nn.utils.clip_grad_norm_(moved, CLIP)
        rates = [group["lr"] for group in self.opt.param_groups]
        for group in self.opt.param_groups if self.plan.scheduled else ():
            group["lr"] *= 1 - self.updates / TOTAL
        self.opt.step()
        self.opt.zero_grad()
        for group, rate in zip(self.opt.param_groups, rates, strict=True):
            group["lr"] = rate
        self.updates += 1

    def note(self, seed):
        """torch.optim would take a state that holds a note for one that it has made."""

    def cast(self, dtype):
        super().cast(dtype)
        self.opt.load_state_dict(self.opt.state_dict())  # This casts the state.


def next_action(plan, layout, seed):
    """The name of a method of `Run`, and its arguments."""
    rng, names = plan.rng, list(SHAPES)[1:]  # `a` always has a gradient, as GradScaler needs.
    action = rng.choices(list(ACTIONS), list(ACTIONS.values()))[0]
    source, target = (rng.randrange(len(layout)) for _ in "st")
    unused = [name for name in names if not any(name in own for own in layout)]
    edits = [("weight_decay", rng.choice([0.0, 0.1]))]
    if not plan.scheduled:
        edits.append(("lr", rng.uniform(0, LR)))
    if plan.rule == "SGD":
        edits.append(("momentum", rng.choice([0.0, 0.8])))
    if action == "add" and unused:
        return action, (unused[0], rng.choice([{}, {"lr": LR / 2}, {"weight_decay": 0.2}]))
    if action == "move" and len(layout[source]) > 1:
        return action, (source, rng.randrange(len(layout[source])), target)
    return {
        "overflow": ("step", (seed, (), True)),
        "flush": ("flush", ()),
        "freeze": ("freeze", (rng.choice(names), True)),
        "unfreeze": ("freeze", (rng.choice(names), False)),
        "edit": ("edit", (source, *rng.choice(edits))),
        "materialise": ("materialise", ()),
        "cast": ("cast", (rng.choice(plan.dtypes),)),
        "overwrite": ("overwrite", (rng.choice(names), seed)),
        "note": ("note", (seed,)),
        "resume": ("resume", (rng.random() < 0.5,)),
    }.get(action, ("step", (seed, rng.sample(names, rng.randrange(3)))))


@pytest.mark.filterwarnings("error::optfactory.OptFactoryWarning")
@pytest.mark.parametrize("seed", range(60))
def test_a_resumed_run_equals_the_unbroken_one_and_torch_optims(seed, tmp_path):
    plan = Plan(seed)
    unbroken, resumed = Run(plan), Run(plan)
    references = [] if plan.compact else [Reference(plan)]
    for number in range(1, 60):
        action, arguments = next_action(plan, unbroken.layout, number)
        print(action, arguments)
        if action == "resume":
            resumed.resume(tmp_path / "state.safetensors" if arguments[0] else None)
        else:
            for run in (unbroken, resumed, *references):
                getattr(run, action)(*arguments)
        torch.testing.assert_close(resumed.ready(), unbroken.ready(), rtol=0, atol=0)
        for reference in references:
            torch.testing.assert_close(unbroken.ready(), reference.ready(), rtol=1e-5, atol=1e-5)
        notes = [run.opt.state.get(run.params["a"], {}).get("mine") for run in (resumed, unbroken)]
        torch.testing.assert_close(*notes, rtol=0, atol=0)
        assert resumed.opt.state.get("mine") == unbroken.opt.state.get("mine")
