task: tests.released.task
data:
  train:
    train:
      path: /tmp/example/packed/train
      weight: null
      repeat: 1
  val:
    val:
      path: /tmp/example/packed/val
      weight: null
      repeat: 1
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
  steps: 8
  epochs: null
  global_batch: 8
  micro_batch: 2
  checkpoint_activations: false
  compile: false
  skip: []
optim:
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.1
  final_weight_decay: null
  clip: 1.0
  schedule: linear
  warmup: 2.0
  warmup_ratio: 0.0
  hold: 0.0
  final_ratio: null
  cooldown: 0.0
  min_lr: 0.001
  milestones: []
  gamma: 0.1
init:
  weights: null
  replace: []
  branch: null
deepspeed: zero3
precision: fp32
run:
  dir: /tmp/example/stage3
  seed: 0
  stop_after: null
  max_minutes: null
  hang_seconds: 600.0
  max_nonfinite_steps: 10
  deterministic: false
  tf32: true
checkpoint:
  every: 1000
  every_minutes: null
  keep: 2
  keep_every: 0
  keep_lowest:
  - loss
  keep_highest: []
  background: true
eval:
  every: 4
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
