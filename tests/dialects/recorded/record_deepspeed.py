"""Record what DeepSpeed's engine does on the CPU, alone and under Hugging Face's Trainer.

pip install deepspeed==0.20.4
PYTHONPATH=tests DS_ACCELERATOR=cpu python tests/dialects/recorded/record_deepspeed.py
"""

import os
import sys
import tempfile

import deepspeed
import torch
import transformers
from dialects.test_huggingface import InOrder, Model
from dialects.toy import STEPS_PER_EPOCH, UPDATES, Toy, Trace, cases, save_record


def run(config):
    model = Toy(torch.float32)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, config=config)
    trace = Trace(model).watch(optimizer)
    for batch in range(UPDATES * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch))
        engine.step()
    return trace.to_dict()


def run_trainer(config):
    quiet = {"report_to": [], "save_strategy": "no", "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(tempfile.mkdtemp(), **quiet, **config)
    data = [{"batch": 0}] * (STEPS_PER_EPOCH * args.gradient_accumulation_steps)
    trainer = InOrder(Model(torch.float32), args, train_dataset=data)
    trace = Trace(trainer.model)

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **unused):
            trace.watch(trainer.deepspeed.optimizer)

    trainer.add_callback(Watch)
    trainer.train()
    return trace.to_dict()


if __name__ == "__main__":
    # One process needs no shared memory, whose extension takes minutes to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    store = f"file://{tempfile.mkdtemp()}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    results = {name: run(config) for name, config in cases("deepspeed").items()}
    save_record("deepspeed", deepspeed.__version__, __file__, results)
    results = {name: run_trainer(config) for name, config in cases("huggingface_deepspeed").items()}
    versions = f"{transformers.__version__}, {deepspeed.__version__}"
    save_record("huggingface_deepspeed", versions, __file__, results)
