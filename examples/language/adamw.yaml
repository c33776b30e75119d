optimizer: {name: adamw, lr: 0.01, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 10%}
clip: 1.0
groups:
  - {max_ndim: 1, weight_decay: 0}
