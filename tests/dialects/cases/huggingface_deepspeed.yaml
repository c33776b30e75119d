# TrainingArguments with a deepspeed section. DeepSpeed's fused Adam needs a GPU.
trainers_optimizer:
  {learning_rate: 0.02, max_steps: 24, weight_decay: 0.1, max_grad_norm: 0.5, warmup_steps: 4,
   gradient_accumulation_steps: 2, optim: adamw_torch,
   deepspeed: {zero_optimization: {stage: 0}, train_micro_batch_size_per_gpu: auto,
               gradient_clipping: auto, gradient_accumulation_steps: auto}}
deepspeeds_clipping:
  {learning_rate: 0.02, max_steps: 24, max_grad_norm: 0.1, optim: sgd,
   deepspeed: {zero_optimization: {stage: 0}, train_micro_batch_size_per_gpu: auto,
               fp16: {enabled: auto}}}
deepspeeds_optimizer:
  learning_rate: 0.02
  max_steps: 24
  weight_decay: 0.1
  adam_beta2: 0.9
  lr_scheduler_type: cosine
  deepspeed:
    zero_optimization: {stage: 0}
    train_micro_batch_size_per_gpu: auto
    optimizer:
      type: Adam
      params: {lr: auto, betas: auto, eps: auto, weight_decay: auto, torch_adam: true}
deepspeeds_scheduler:
  learning_rate: 0.02
  max_steps: 24
  warmup_steps: 0.2
  lr_scheduler_type: cosine
  deepspeed:
    zero_optimization: {stage: 0}
    train_micro_batch_size_per_gpu: auto
    optimizer: {type: AdamW, params: {lr: 0.02, betas: [0.9, 0.999], torch_adam: true}}
    scheduler:
      type: WarmupDecayLR
      params: {warmup_min_lr: auto, warmup_max_lr: auto, warmup_num_steps: auto, total_num_steps: auto}
