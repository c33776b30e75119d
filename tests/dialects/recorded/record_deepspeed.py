"""Record what DeepSpeed's engine does with `cases/deepspeed.yaml`, on the CPU.

pip install deepspeed==0.20.4
PYTHONPATH=tests DS_ACCELERATOR=cpu python tests/dialects/recorded/record_deepspeed.py
"""

import os
import sys
import tempfile

import deepspeed
import torch
from dialects.toy import UPDATES, Toy, Trace, cases, save_record


def run(config):
    model = Toy(torch.float32)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, config=config)
    trace = Trace(model).watch(optimizer)
    for batch in range(UPDATES * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch))
        engine.step()
    return trace.to_dict()


if __name__ == "__main__":
    # One process needs no shared memory, whose extension takes minutes to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    store = f"file://{tempfile.mkdtemp()}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    results = {name: run(config) for name, config in cases("deepspeed").items()}
    save_record("deepspeed", deepspeed.__version__, __file__, results)
