# Muon takes the hidden matrices. AdamW takes the embeddings, the head and the vectors.
optimizer: {name: muon, lr: 0.02, weight_decay: 0.1, adjust_lr_fn: match_rms_adamw}
schedule: {name: cosine, warmup_steps: 10%}
clip: 1.0
groups:
  - {max_ndim: 1, weight_decay: 0}
