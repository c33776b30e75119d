optimizer: {name: AdamW, lr: 3e-4, betas: [0.9, 0.95], weight-decay: 0.1}
schedule: {name: cosine, warmup_steps: 5%, min_lr: 3e-5}
groups:
  - {max_ndim: 1, weight_decay: 0}
  - {match: ["encoder.*", "decoder.*"], exclude: "*.bias", lr_scale: 0.1}
  - {regex: "^embed", frozen: true, optional: true}
  - {kind: [norm, embedding], optimizer: {name: lion, lr: 1e-5}}
  - {layer_decay: 0.8}
  - {layer_decay: 0.9, layers: [embed.*, "blocks.#.*", head.*]}
clip: {norm: 1.0}
accumulate: 4
