# yaml-language-server: $schema=../docs/recipe.schema.json
optimizer: {name: adamw, lr: 0.01, betas: [0.9, 0.99], weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 1 epoch, min_lr: 1e-4}
groups:
  - {max_ndim: 1, weight_decay: 0}      # no decay on biases
  - {match: "head.*", lr_scale: 0.5}
clip: {norm: 1.0}
