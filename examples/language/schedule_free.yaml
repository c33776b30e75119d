# It needs no schedule, and so no run length.
optimizer: {name: schedule_free_adamw, lr: 0.02, betas: [0.9, 0.95], weight_decay: 0.1, warmup_steps: 40}
clip: 1.0
groups:
  - {max_ndim: 1, weight_decay: 0}
