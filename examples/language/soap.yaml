optimizer: {name: soap, lr: 0.02, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 10%}
clip: 1.0
groups:
  - {max_ndim: 1, weight_decay: 0}
