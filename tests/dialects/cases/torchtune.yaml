lora:
  model: {_component_: torchtune.models.llama3.lora_llama3_8b, lora_rank: 8}
  optimizer: {_component_: torch.optim.AdamW, fused: true, weight_decay: 0.01, lr: 0.03}
  lr_scheduler:
    _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
    num_warmup_steps: 5
  epochs: 8
  gradient_accumulation_steps: 2
  clip_grad_norm: 1.0
  profiler: {_component_: torchtune.training.setup_torch_profiler, warmup_steps: 3}
two_waves:
  optimizer: {_component_: torch.optim.SGD, lr: 0.1}
  lr_scheduler:
    _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
    num_warmup_steps: 0
    num_cycles: 2
  epochs: 8
  gradient_accumulation_steps: 1
  clip_grad_norm: inf
