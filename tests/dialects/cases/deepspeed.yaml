# DeepSpeed's fused Adam needs a GPU, so these ask for PyTorch's.
adam_is_adamw:
  train_batch_size: 1
  optimizer: {type: Adam, params: {lr: 0.01, weight_decay: 0.1, torch_adam: true}}
plain_adam:
  train_batch_size: 2
  gradient_accumulation_steps: 2
  gradient_clipping: 0
  optimizer: {type: Adam, params: {weight_decay: 0.1, adam_w_mode: false, torch_adam: true}}
log_warmup:
  train_batch_size: 1
  gradient_clipping: 2.0
  optimizer: {type: AdamW, params: {lr: 0.5, betas: [0.8, 0.95], torch_adam: true}}
  scheduler:
    {type: WarmupLR, params: {warmup_min_lr: 0.001, warmup_max_lr: 0.02, warmup_num_steps: 6}}
warmup_to_the_optimizers_rate:
  train_batch_size: 1
  optimizer: {type: SGD, params: {lr: 0.1, momentum: 0.9}}
  scheduler: {type: WarmupLR, params: {warmup_num_steps: 1, warmup_type: linear}}
warmup_decay:
  train_batch_size: 1
  optimizer: {type: Adagrad, params: {lr: 0.1}}
  scheduler:
    type: WarmupDecayLR
    params: {warmup_min_lr: 0.0001, warmup_num_steps: 4, total_num_steps: 18, warmup_type: linear}
warmup_cosine:
  train_batch_size: 1
  optimizer: {type: AdamW, params: {lr: 0.02, torch_adam: true}}
  scheduler:
    {type: WarmupCosineLR, params: {warmup_min_ratio: 0.1, warmup_num_steps: 5, total_num_steps: 20}}
torch_scheduler:
  train_batch_size: 1
  optimizer: {type: RMSprop, params: {lr: 0.01}}
  scheduler: {type: StepLR, params: {step_size: 5}}
arguments_beside_params_are_not_read:
  train_batch_size: 1
  optimizer: {type: SGD, momentum: 0.9, params: {lr: 0.1}}
one_cycle:
  train_batch_size: 1
  optimizer: {type: Adam, params: {torch_adam: true}}
  scheduler: {type: OneCycle, params: {cycle_min_lr: 0.001, cycle_max_lr: 0.02, cycle_first_step_size: 7}}
one_cycle_with_stairs_and_decay:
  train_batch_size: 1
  optimizer: {type: Adam, params: {torch_adam: true}}
  scheduler:
    type: OneCycle
    params:
      cycle_min_lr: 0.002
      cycle_max_lr: 0.02
      cycle_first_step_size: 6
      cycle_first_stair_count: 3
      cycle_second_step_size: 9
      decay_step_size: 2
      decay_lr_rate: 0.5
      cycle_min_mom: 0.5
      cycle_max_mom: 0.95
one_cycle_leaves_sgds_momentum:
  train_batch_size: 1
  optimizer: {type: SGD, params: {momentum: 0.5}}
  scheduler: {type: OneCycle, params: {cycle_min_lr: 0.01, cycle_max_lr: 0.2, cycle_first_step_size: 5}}
