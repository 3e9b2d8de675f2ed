task: masked-image
data:
  train:
    train:
      path: /tmp/example/packed/train
      weight: null
      repeat: 1
  val: {}
  mix: weighted
  workers: 0
  lanes: null
  max_bad_samples: 100
  remote:
    timeout_seconds: 30.0
    patience_seconds: 300.0
    requests: 32
    read_ahead_mb: 1024.0
    cache: null
    cache_gb: 100.0
train:
  steps: 3
  epochs: null
  global_batch: 8
  micro_batch: 4
  checkpoint_activations: false
  compile: false
  skip: []
optim:
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  final_weight_decay: null
  clip: 1.0
  schedule: linear
  warmup: 0.02
  warmup_ratio: 0.0
  hold: 0.3
  final_ratio: 0.02
  cooldown: 0.0
  min_lr: 0.0
  milestones: []
  gamma: 0.1
init:
  weights: null
  replace: []
  branch: null
deepspeed: zero1
precision: fp32
run:
  dir: /tmp/example/tokenizer-run
  seed: 0
  stop_after: null
  max_minutes: null
  hang_seconds: 600.0
  max_nonfinite_steps: 10
  deterministic: false
  tf32: true
checkpoint:
  every: 500
  every_minutes: null
  keep: 2
  keep_every: 0
  keep_lowest: []
  keep_highest: []
  background: true
eval:
  every: 500
  micro_batch: null
  gather: true
  previews: 8
  hang_seconds: 3600.0
log:
  every: 1
  tensorboard: false
  wandb: disabled
  wandb_project: ds-train
  profile: null
  peak_tflops: null
inputs:
  size: 16
  margin: 1.125
  scales:
  - 1
  - 2
  - 3
  - 4
  crops: null
tokenizer:
  widths:
  - 8
  - 8
  - 16
  blocks: 1
  channels: 8
  codes: 32
  weights: null
  commitment: 0.25
  decay: 0.95
  revive_below: 0.03
model:
  depth: 3
  heads: 1
  branch_blocks: 2
  drop_path: null
  gate_init: 1.0
  classes: 1000
  new_classes: false
  seal_hidden: false
  weights: null
objective:
  phase: tokenizer
  label_smoothing: 0.0
  label_dropout: 0.1
  scale_weights: null
sampling:
  guidance: 1.7
  top_k: 64
  top_p: 0.99
  refine: auto
  seed: 0
  batch: 32
quality:
  features: facebook/dinov2-small
  samples: 50000
  in_training: false
