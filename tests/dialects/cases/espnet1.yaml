# The part of a name before the first underscore is the script that reads the config.
asr_defaults: {etype: vggblstm}
asr_eps_decay: {opt: adadelta, eps: 1.0e-4, eps-decay: 0.1, criterion: loss, mtlalpha: 0.5}
asr_eps_decay_only: {eps-decay: 0.5, criterion: loss_eps_decay_only, weight-decay: 0.01}
asr_pure_ctc: {opt: adadelta, mtlalpha: 1.0}
asr_adam_ignores_eps: {opt: adam, eps: 0.1, weight-decay: 0.1, accum-grad: 3, sortagrad: 0}
asr_noam:
  model-module: espnet.nets.pytorch_backend.e2e_asr_transformer:E2E
  opt: noam
  adim: 256
  transformer-lr: 5.0
  transformer-warmup-steps: 6
  accum-grad: 2
  grad-clip: 2
  weight-decay: 0.5
asr_noam_defaults: {model-module: "espnet.nets.pytorch_backend.e2e_asr_transformer:E2E", opt: noam}
asr_transducer:
  model-module: espnet.nets.pytorch_backend.e2e_asr_transducer:E2E
  opt: noam
  noam-adim: 144
  noam-lr: 1.0
  optimizer-warmup-steps: 4
asr_transducer_old_spellings:
  model-module: espnet.nets.pytorch_backend.e2e_asr_transducer:E2E
  opt: noam
  noam-adim: 256
  noam-lr: 3.0
  transformer-lr: 1.0
  transformer-warmup-steps: 5
tts_adam: {model-module: "espnet.nets.pytorch_backend.e2e_tts_tacotron2:Tacotron2", lr: 0.01}
tts_default_model: {embed-dim: 512, reduction-factor: 1, maxlen-in: 150, lr: 0.01}
tts_noam: {model-module: "espnet.nets.pytorch_backend.e2e_tts_transformer:Transformer", opt: noam}
st_adam: {opt: adam, lr: 0.01, lr-decay: 0.5, criterion: loss, sortagrad: 0}
lm_defaults: {layer: 2, unit: 650, batchsize: 64}
lm_cosine:
  opt: adam
  lr: 0.01
  schedulers: lr=cosine
  lr-cosine-warmup: 3
  lr-cosine-total: 8
  gradclip: 1.0
  accum-grad: 2
lm_noam: {opt: sgd, lr: 0.1, weight-decay: 0.01, schedulers: lr=noam, lr-noam-warmup: 5}
lm_two_schedulers:
  {opt: adadelta, schedulers: [lr=noam, eps=cosine], lr-noam-warmup: 3, eps-cosine-total: 40}
