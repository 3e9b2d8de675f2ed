# One head learns to retrieve, caption, answer and choose, from scratch on generated clips. Needs no download.
extends: video-text/tiny
model:
  variant: unified
  # Three stages leave 4×4 cells of a frame, so that two shapes seldom share one.
  video: {size: micro, stages: 3, drop_path: 0.0}
  text: {layers: 3}
  quick_init: true
objective:
  kind: [retrieval, caption, open-qa, choice-by-matching]
  hard_negatives: true
  # Captions name both things of every clip, so they teach the video encoder most.
  every_token: true
  caption_weight: 4
train: {steps: 2000, global_batch: 64, micro_batch: 64}
optim: {name: muon, lr: 1.2e-3, weight_decay: 0.05, warmup: 40, hold: 0.6}
eval: {every: 0}
log: {every: 20}
