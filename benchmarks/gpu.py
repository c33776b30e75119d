"""Run the GPU tests, then time every rule and some recipes beside the peers that are installed.

    python benchmarks/gpu.py [--skip-tests] [--only TEXT]

It needs a checkout, PyTorch 2.11 or later, Triton, pytest and optfactory's own dependencies, but no
network and no installed optfactory. `--device cpu` tries the script out in Triton's interpreter.
"""

import argparse
import inspect
import math
import os
import subprocess
import sys
import tempfile
import time
import tomllib
import warnings
from functools import partial
from importlib import import_module, util
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEST_SECONDS, SECONDS = 240, 440
"""After these times the tests are stopped, and no further row is begun."""

PEERS = {
    "prodigy": ("prodigyopt", "Prodigy"),
    "schedule_free_adamw": ("schedulefree", "AdamWScheduleFree"),
}
MATRIX_RULES = "muon", "galore", "soap"
CLIP = {"optimizer": "adamw", "clip": {"norm": 1.0}}
RECIPES = {
    "clip": CLIP,
    "clip, schedule": CLIP | {"schedule": {"name": "cosine", "total_steps": 10**6}},
    "clip, ema": CLIP | {"wrap": ["ema"]},
    "clip, in a CUDA graph": CLIP,
    "clip, bfloat16 state": CLIP | {"state_dtype": "bfloat16"},
    "clip, int8 state, bfloat16 weights": CLIP | {"state_dtype": "int8"},
}


def use_checkout(folder):
    """Import optfactory from here, with the entry points that an install would have written."""
    (info := Path(folder, f"optfactory-{PROJECT['version']}.dist-info")).mkdir()
    (info / "METADATA").write_text(f"Name: optfactory\nVersion: {PROJECT['version']}\n")
    sections = (
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in PROJECT["entry-points"].items()
    )
    (info / "entry_points.txt").write_text("\n".join(sections))
    sys.path[:0] = folder, str(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, str(ROOT), os.getenv("PYTHONPATH", "")])


def start_tests(on_gpu):
    """Compiling kernels takes most of the tests' time, so several processes share them."""
    files = ["tests/test_cuda.py"] + ([] if on_gpu else ["tests/triton_interpreter.py"])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command.append("--disable-warnings")
    chosen = ["-k", "not odd_expressions", *files]  # That one needs Chainer, and takes no device.
    listed = subprocess.run([*command, "--co", *chosen], cwd=ROOT, capture_output=True)
    tests = [line for line in listed.stdout.decode().splitlines() if "::" in line]
    if listed.returncode:
        sys.exit(listed.stdout.decode() + listed.stderr.decode())
    count = min(len(os.sched_getaffinity(0)), 8)
    return [subprocess.Popen([*command, *tests[i::count]], cwd=ROOT) for i in range(count)]


def has_failed(process, deadline):
    try:
        return process.wait(max(deadline - time.monotonic(), 0)) != 0
    except subprocess.TimeoutExpired:
        process.kill()
        print("\nThe tests ran out of time. Run them alone: pytest tests/test_cuda.py")
        return True


def peers_of(name):
    """By label, what builds each other implementation of this rule."""
    found = {}
    if name in PEERS and util.find_spec(PEERS[name][0]):
        found[PEERS[name][0]] = getattr(import_module(PEERS[name][0]), PEERS[name][1])
    for package in "torch.optim", "pytorch_optimizer":
        if not found and util.find_spec(package):
            for key, kind in vars(import_module(package)).items():
                if key.lower() == name and inspect.isclass(kind):
                    modes = {"foreach", "fused"} & inspect.signature(kind).parameters.keys()
                    found = {mode: partial(kind, **{mode: True}) for mode in modes} or {"": kind}
    return found


def stepper(opt):
    if hasattr(opt, "train"):
        opt.train()
    return opt.step


def rule_row(name):
    options = {"lr": 1e-4} | ({"momentum": 0.9} if name == "sgd" else {})
    if name == "prodigy":  # Under steady gradients its rate would grow until it overflowed.
        options["growth_rate"] = 1.0
    kinds = {"ours": partial(of.build, name), **peers_of(name)}
    return {k: lambda x, kind=kind: stepper(kind(x, **options)) for k, kind in kinds.items()}


def recipe_row(title, recipe):
    def ours(params):
        if "bfloat16 weights" in title:
            for param in params:
                param.data, param.grad = param.data.bfloat16(), None
                param.grad = torch.randn_like(param)
        if "graph" not in title:
            return of.build(recipe, params).step
        opt = of.build(recipe, params, capturable=True)
        opt.step()
        if not params[0].is_cuda:
            return opt.step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            opt.step()
        return lambda opt=opt: graph.replay()  # The graph writes to the optimizer's memory.

    def theirs(params):
        opt = torch.optim.AdamW(params, fused=True)
        average = [param.detach().clone() for param in params if "wrap" in recipe]
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10**6)

        @torch.no_grad()
        def step():
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            opt.step()
            if "schedule" in recipe:
                cosine.step()
            if average:
                torch._foreach_lerp_(average, params, 1e-3)

        return step

    return {"ours": ours, "fused": theirs}


def timed(makers, shapes, device):
    """Each contender's seconds for a step. As in a loop, a few are queued before a wait."""
    queued = 1 if device == "cpu" else 4

    def contender(make):
        params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        step = make(params)

        def run():
            for _ in range(queued):
                step()
            getattr(torch, device).synchronize()

        return run

    times = race({name: contender(make) for name, make in makers.items()}, seconds=0.2)
    return {name: seconds / queued for name, seconds in times.items()}


def table(title, rows, models, device, deadline):
    """Print the speed-up over the fastest peer, and return each one."""
    print_head(title, *models)
    ratios = {}
    for name, makers in rows.items():
        if time.monotonic() > deadline:
            print_row(name, *["out of time"] * len(models))
            continue
        cells = []
        for model, shapes in models.items():
            if name in MATRIX_RULES:  # Their peers take nothing else.
                shapes = [x for x in shapes if len(x) == 2 and max(x) <= 4096]
            times = timed(makers, shapes, device) if shapes else {}
            ours = times.pop("ours", None)
            cells.append(f"{ours * 1e3:.3g} ms" if ours else "")
            if times:
                ratios[name, model] = min(times.values()) / ours
                cells[-1] = f"{ratios[name, model]:.2f}x ({cells[-1]})"
        print_row(name, *cells)
    return ratios


def bandwidth(size, device):
    """What AdamW moves in a second, as a share of what a copy moves. It moves 28 bytes a value."""
    makers = {"copy": lambda x: partial(torch.Tensor.copy_, x[0].detach(), x[0].grad)}
    for engine in "auto", "fused":
        makers[engine] = lambda params, x=engine: of.build("adamw", params, engine=x).step
    times = timed(makers, [(size,)], device)
    copy = 8 * size / times.pop("copy")
    shares = (f"{28 * size / seconds / copy:.0%} with {name}" for name, seconds in times.items())
    print(f"\nA copy moves {copy / 1e9:.0f} GB/s. AdamW reaches {' and '.join(shares)}.")


def measure(asked, deadline):
    models = {name: MODELS[name] for name in ("tiny MLP", "600 small", "ResNet-18")}
    models |= {"GPT-2": GPT2, "one of 2^28": [(2**14, 2**14)]}
    if asked.device == "cpu":
        models = {"two small": [(8, 6), (8,)]}
    else:
        print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(
        "Numba is installed." if util.find_spec("numba") else "Without Numba, checks take longer."
    )
    # The slowest come last, so that they are what a lack of time cuts.
    names = sorted(PROJECT["entry-points"]["optfactory.optimizers"], key=MATRIX_RULES.__contains__)
    recipes = {title: recipe_row(title, x) for title, x in RECIPES.items() if asked.only in title}
    bandwidth(math.prod([*models.values()][-1][0]), asked.device)
    table(
        "AdamW, against torch's float32 clip and fused step",
        recipes,
        models,
        asked.device,
        deadline,
    )
    rules = {name: rule_row(name) for name in names if asked.only in name}
    ratios = table("Against the fastest peer", rules, models, asked.device, deadline)
    in_torch = {name.lower() for name in vars(torch.optim)}
    if ratios := [ratio for (name, _), ratio in ratios.items() if name in in_torch]:
        mean, least = geometric_mean(ratios), min(ratios)
        print(f"\nAgainst torch.optim: geometric mean {mean:.2f}x, lowest cell {least:.2f}x.")


if __name__ == "__main__":
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--only", default="", help="time only the rows with this in their name")
    asked = parser.parse_args()
    if asked.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        use_checkout(folder)
        import torch
        from harness import GPT2, MODELS, print_head, print_row, race

        import optfactory as of

        if asked.device == "cpu":
            from optfactory.backends.pytorch import run

            run.accelerator_of = lambda *_: torch.device("cpu")
        elif not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU. Try the script out with --device cpu.")
        tests = [] if asked.skip_tests else start_tests(asked.device == "cuda")
        failed = any([has_failed(process, started + TEST_SECONDS) for process in tests])
        warnings.filterwarnings("ignore", ".*have no names")
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")
        measure(asked, started + SECONDS)
    print(f"\nIt took {time.monotonic() - started:.0f} s.")
    sys.exit("Some tests failed: see above." if failed else 0)
