# The whole architecture, at a size that learns generated tiles on a CPU. Needs no download.
task: polygon
model:
  encoder: {pretrained: null, width: 96, layers: 2, heads: 3, patch: 8}
  slots: 24
  width: 64
  layers: 3
  heads: 2
  mlp: 128
  dropout: 0.0
  smooth_start: true
inputs: {size: 64, rotate: 0.0, recolour: false, order: sorted}
objective: {sinkhorn_rounds: 10, spread: 1.0}
data: {workers: 0}
train: {steps: 5000, global_batch: 32, micro_batch: 16}
optim: {lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 1.0e-4, clip: 1.0, schedule: linear, warmup: 0.05}
checkpoint: {every: 1000, keep_lowest: loss, keep_highest: iou}
eval: {every: 1000}
