"""Record what ESPnet does with `cases/espnet1.yaml` and `cases/espnet2.yaml`.

    pip install --no-deps espnet==202412 typeguard humanfriendly configargparse
    PYTHONPATH=tests python tests/dialects/recorded/record_espnet.py

The parsers, optimizers, schedulers and update loops are ESPnet's. Audio libraries are left out.
"""

import inspect
import re
import sys
import tempfile
import textwrap
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
import yaml
from dialects.toy import EPOCHS, METRICS, STEPS_PER_EPOCH, UPDATES, Toy, Trace, cases, save_record

import_module("optfactory.backends.chainer")  # Lets Chainer import on NumPy 2.
import_module("chainer.training").StandardUpdater.device = None  # As in Chainer 6: writable.


class AudioLibraries:
    """Lets ESPnet import libraries that no optimizer uses."""

    names = "h5py kaldiio librosa soundfile editdistance nltk g2p_en jamo sentencepiece".split()
    names += ["torch_complex", "torchaudio", "pytorch_wpe"]

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in self.names else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __version__="1.0")

    def exec_module(self, module):
        pass


sys.meta_path.append(AudioLibraries())


def as_file(config):
    path = Path(tempfile.mkdtemp()) / "train.yaml"
    path.write_text(yaml.safe_dump(config))
    return ["--config", str(path)]


def run_passage(function, first, last, **names):
    """Run the lines of a long function from one comment up to another."""
    source = inspect.getsource(function)
    start = source.rindex("\n", 0, source.index(first))
    passage = source[start : source.rindex("\n", 0, source.index(last, start))]
    scope = vars(inspect.getmodule(function)) | names
    exec(textwrap.dedent(passage), scope)
    return scope


def espnet2(config):
    from espnet2.tasks.abs_task import AbsTask
    from espnet2.train.distributed_utils import DistributedOption
    from espnet2.train.reporter import Reporter
    from espnet2.train.trainer import Trainer

    class Task(AbsTask):
        add_task_arguments = classmethod(lambda cls, parser: None)

    class Model(Toy):
        def forward(self, batch, **unused):
            return super().forward(batch), {}, torch.tensor(1)

    args, model = Task.get_parser().parse_args(as_file(config)), Model()
    names = {"cls": Task, "args": args, "model": model}
    run_passage(AbsTask.main_worker, "for t in args.freeze_param", "# Use adapter", **names)
    built = run_passage(AbsTask.main_worker, "# 3. Build optimizer", "pytorch_cudnn_", **names)
    loop = {key: built[key] for key in ("optimizers", "schedulers")}
    trace, reporter = Trace(model).watch(loop["optimizers"][0]), Reporter()
    options, size = Trainer.build_options(args), STEPS_PER_EPOCH * args.accum_grad
    for epoch in range(EPOCHS):
        reporter.set_epoch(epoch + 1)
        numbers = range(epoch * size, (epoch + 1) * size)
        with reporter.observe("train") as sub_reporter:
            Trainer.train_one_epoch(
                model=model,
                iterator=[(["id"], {"batch": torch.tensor(n)}) for n in numbers],
                scaler=None,
                reporter=sub_reporter,
                summary_writer=None,
                options=options,
                distributed_option=DistributedOption(),
                **loop,
            )
        with reporter.observe("valid") as sub_reporter:
            sub_reporter.register({"loss": METRICS[epoch]})
            sub_reporter.next()
        names = {"reporter": reporter, "trainer_options": options, **loop}
        run_passage(Trainer.run, "# 2. LR Scheduler step", "if trainer_options.sharded", **names)
    return trace.to_dict()


class Batches(import_module("chainer.dataset").Iterator):
    epoch = 0

    def __init__(self, wrap):
        self.wrap, self.numbers = wrap, iter(range(10_000))

    def __next__(self):
        return self.wrap(next(self.numbers))


def espnet1_arguments(task, config):
    """Parse as the script does, with the model's own options."""
    script = import_module(f"espnet.bin.{task}_train")
    required = ["--outdir", "o", "--dict", "d", "--train-json", "t", "--valid-json", "v"]
    required = {
        "lm": [*required[:4], "--train-label", "t", "--valid-label", "v"],
        "tts": required[:2] + required[4:],
    }.get(task, required)
    source = inspect.getsource(script.main)
    end = re.search(r"parser\.parse_args\(cmd_args\)\n", source).end()
    scope = dict(vars(script))
    exec(source[:end] + "    return args", scope)
    return scope["main"]([*as_file(config), "--backend", "pytorch", *required])


def espnet1_speech(task, config):
    args, model = espnet1_arguments(task, config), Toy()
    module = import_module(f"espnet.{task}.pytorch_backend.{task}")
    mode = "transducer" if "transducer" in str(args.model_module) else "mtl"
    names = {"args": args, "model": model, "model_params": model.parameters()}
    names["mtl_mode"] = "ctc" if getattr(args, "mtlalpha", 0) == 1 else mode
    last = "# FIXME: TOO" if task == "tts" else "# setup apex"
    optimizer = run_passage(module.train, "# Setup an optimizer", last, **names)["optimizer"]
    optimizer.target = None
    trace = Trace(model).watch(getattr(optimizer, "optimizer", optimizer))
    extensions = []
    trainer = SimpleNamespace(extend=lambda act, trigger: extensions.append((act, trigger)))
    if task == "tts":
        batches, device = Batches(lambda n: {"batch": torch.tensor(n)}), "cpu"
        updater = module.CustomUpdater(model, args.grad_clip, batches, optimizer, device)
    else:
        batches = Batches(lambda n: (torch.tensor(n),))
        updater = module.CustomUpdater(
            model, args.grad_clip, batches, optimizer, "cpu", 0, accum_grad=args.accum_grad
        )
        # Reloading the best weights is the training loop's part, so it is left out.
        names |= {"trainer": trainer, "restore_snapshot": lambda *a, **k: lambda trainer: None}
        last = "if is_writable_process" if task == "asr" else "# Write a log"
        run_passage(module.train, "# epsilon decay in the optimizer", last, **names)
    trainer.updater = updater
    for epoch in range(EPOCHS):
        while updater.iteration < (epoch + 1) * STEPS_PER_EPOCH:
            updater.update()
        trainer.observation = {f"validation/main/{key}": METRICS[epoch] for key in ("acc", "loss")}
        for act, trigger in extensions:
            trigger._interval_trigger = lambda trainer: True
            if trigger(trainer):
                act(trainer)
    return trace.to_dict()


def espnet1_lm(config):
    from espnet.lm.pytorch_backend import lm

    class Model(Toy):
        def forward(self, batch, target):
            return super().forward(batch), torch.zeros(1), torch.ones(1)

    args, model = espnet1_arguments("lm", config), Model()
    built = run_passage(lm.train, "# Set up an optimizer", "# setup apex", args=args, model=model)
    optimizer = built["optimizer"]
    optimizer.target, trace = None, Trace(model).watch(optimizer)
    batches = Batches(lambda n: [(np.array([n]), np.array([n]))])
    updater = lm.BPTTUpdater(
        batches, model, optimizer, built["schedulers"], [-1], args.gradclip, False, args.accum_grad
    )
    for _ in range(UPDATES):
        updater.update()
    return trace.to_dict()


def espnet1(name, config):
    task = name.partition("_")[0]
    return espnet1_lm(config) if task == "lm" else espnet1_speech(task, config)


if __name__ == "__main__":
    results = {name: espnet2(config) for name, config in cases("espnet2").items()}
    save_record("espnet2", version("espnet"), __file__, results)
    results = {name: espnet1(name, config) for name, config in cases("espnet1").items()}
    save_record("espnet1", version("espnet"), __file__, results)
