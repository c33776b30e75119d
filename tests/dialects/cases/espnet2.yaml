defaults: {max_epoch: 8}
sgd_defaults: {optim: sgd}
conformer:
  accum_grad: 2
  optim: adam
  optim_conf: {lr: 0.02, weight_decay: 0.000001}
  scheduler: warmuplr
  scheduler_conf: {warmup_steps: 5}
noam:
  optim: Adam
  optim_conf: {lr: 1.0, betas: [0.9, 0.98], eps: 1.0e-9}
  scheduler: NoamLR
  scheduler_conf: {model_size: 256, warmup_steps: 4}
spared: {optim: adamw, optim_conf: {lr: 0.05}, exclude_weight_decay: true}
spared_but_for_biases:
  optim: adam
  optim_conf: {lr: 0.05, weight_decay: 0.1}
  exclude_weight_decay: true
  exclude_weight_decay_conf: {bias_weight_decay: true}
spared_but_for_norms:
  optim: adamw
  optim_conf: {lr: 0.05, weight_decay: 0.1}
  exclude_weight_decay: true
  exclude_weight_decay_conf: {normalization_weight_decay: true}
frozen: {optim: adamax, freeze_param: [encoder, embed.weight, absent], grad_clip: 1}
largest_value: {optim: rmsprop, optim_conf: {alpha: 0.9}, grad_clip: 0.5, grad_clip_type: .inf}
step: {optim: adagrad, scheduler: steplr, scheduler_conf: {step_size: 2, gamma: 0.5}}
multi_step: {optim: radam, scheduler: multisteplr, scheduler_conf: {milestones: [2, 5]}}
exponential: {optim: sgd, scheduler: exponentiallr, scheduler_conf: {gamma: 0.9}}
cosine_past_its_end:
  {optim: sgd, scheduler: cosineannealinglr, scheduler_conf: {T_max: 4, eta_min: 0.001}}
plateau:
  optim: adam
  scheduler: reducelronplateau
  scheduler_conf: {mode: min, factor: 0.5, patience: 1}
plateau_stops_at_eps:
  optim: sgd
  scheduler: reducelronplateau
  scheduler_conf: {patience: 0, eps: 0.005}
warmup_plateau:
  optim: adam
  scheduler: warmupreducelronplateau
  scheduler_conf: {warmup_steps: 4, mode: max, factor: 0.5, patience: 0}
warmup_step:
  optim: sgd
  scheduler: warmupsteplr
  scheduler_conf: {warmup_steps: 5, steps_per_epoch: 3, step_size: 2, gamma: 0.5}
piecewise:
  optim: adamw
  scheduler: piecewiselinearwarmuplr
  scheduler_conf: {warmup_steps_list: [0, 4, 9], warmup_lr_list: [0.0, 0.0002, 0.002]}
piecewise_late:
  optim: sgd
  scheduler: piecewiselinearwarmuplr
  scheduler_conf: {warmup_steps_list: [3, 6], warmup_lr_list: [0.01, 0.1]}
one_cycle: {optim: adam, scheduler: onecyclelr, scheduler_conf: {max_lr: 0.1, total_steps: 25}}
cyclic:
  optim: sgd
  scheduler: cycliclr
  scheduler_conf: {base_lr: 0.01, max_lr: 0.1, step_size_up: 3, step_size_down: 5, mode: triangular2}
cyclic_range:
  optim: adam
  scheduler: cycliclr
  scheduler_conf: {base_lr: 0.01, max_lr: 0.1, step_size_up: 4, mode: exp_range, gamma: 0.9}
restarts: {optim: sgd, scheduler: cosineannealingwarmrestarts, scheduler_conf: {T_0: 3, T_mult: 2}}
warmup_restarts:
  optim: adam
  optim_conf: {lr: 123.0}
  scheduler: cosineannealingwarmuprestarts
  scheduler_conf: {first_cycle_steps: 5, cycle_mult: 1.5, warmup_steps: 2, gamma: 0.8}
restarts_without_warmup:
  {optim: sgd, scheduler: cosineannealingwarmuprestarts, scheduler_conf: {first_cycle_steps: 7}}
