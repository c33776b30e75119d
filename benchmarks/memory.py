"""Peak memory and final loss of a fine-tune of DistilGPT2, in each mode and beside the peers.

    python benchmarks/memory.py [--steps N] [MODE ...]

Each mode runs in its own process, on Linux. It needs transformers, and downloads 350 MB.
bitsandbytes and torchao take part if they are installed.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
from importlib import import_module, util
from pathlib import Path
from pydoc_data.topics import topics

import torch
from harness import print_head, print_row

import optfactory as of

MODEL, LENGTH, OPTIONS = "distilbert/distilgpt2", 64, {"lr": 5e-5, "weight_decay": 0.01}
INT8 = {"state_dtype": "int8"}
LEAST = INT8 | {"compensation": "stochastic"}
# The weights' dtype, and either our settings or a peer's module, class and arguments.
MODES = {
    "torch.optim, float32": ("float32", ("torch.optim", "AdamW", {"fused": True})),
    "torch.optim, bfloat16": ("bfloat16", ("torch.optim", "AdamW", {"fused": True})),
    "bitsandbytes, 8-bit": ("bfloat16", ("bitsandbytes.optim", "AdamW8bit", {})),
    "torchao, 8-bit": ("bfloat16", ("torchao.optim", "AdamW8bit", {"bf16_stochastic_round": True})),
    "float32": ("float32", {}),
    "bfloat16": ("bfloat16", {}),
    "int8 state": ("bfloat16", INT8),
    "int8 state, int8 compensation": ("bfloat16", INT8 | {"compensation": "int8"}),
    "int8 state, stochastic": ("bfloat16", LEAST),
    "int8 state, stochastic, in backward": ("bfloat16", LEAST),
}


def memory(key):
    """One of the process's figures, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(dict(line.split(":", 1) for line in lines)[key].split()[0])


def build(how, model):
    if isinstance(how, dict):
        return of.build("adamw", model, **OPTIONS, **how)
    module, name, arguments = how
    return getattr(import_module(module), name)(model.parameters(), **OPTIONS, **arguments)


def fine_tune(mode, steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dtype, how = MODES[mode]
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()))["input_ids"]
    passages = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()
    for param in model.parameters():  # Out of the mapped file.
        param.data = param.data.clone()
    weights, opt = sum(param.nbytes for param in model.parameters()), build(how, model)
    if "in backward" in mode:
        of.step_in_backward(opt)
    for step, passage in enumerate(passages[:steps, None]):
        if step == 2:  # Compilers have come and gone. What they left is no tensor's.
            state = [x for own in opt.state.values() for x in own.values() if torch.is_tensor(x)]
            held = weights + sum(map(stored_bytes, state))
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            rest = memory("VmRSS") - held
        model(passage, labels=passage).loss.backward()
        opt.step()
        opt.zero_grad()
    peak, count = memory("VmHWM") - rest, model.num_parameters()
    with torch.no_grad():
        loss = model.float()(passages[-32:], labels=passages[-32:]).loss.item()
    return held / count, peak / count, peak / 1e6, loss


def stored_bytes(tensor):
    """A tensor subclass, such as torchao's state, lists the tensors that it is made of."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(MODES))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        return print(json.dumps(fine_tune(args.modes[0], args.steps)))
    print_head("AdamW", "Weights and state, bytes a value", "Peak, likewise", "Peak, MB", "Loss")
    for mode in args.modes:
        if isinstance(how := MODES[mode][1], tuple) and not util.find_spec(how[0].split(".")[0]):
            continue
        command = [sys.executable, __file__, mode, "--alone", f"--steps={args.steps}"]
        # Then malloc gives a freed tensor's memory back at once.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            print_row(mode, "failed: " + done.stderr.strip().splitlines()[-1][:100], "", "", "")
            continue
        held, peak, megabytes, loss = json.loads(done.stdout.splitlines()[-1])
        print_row(mode, f"{held:.2f}", f"{peak:.2f}", f"{megabytes:.0f}", f"{loss:.4f}")


if __name__ == "__main__":
    main()
