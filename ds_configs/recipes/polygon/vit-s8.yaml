# The published recipe for INRIA and SpaceNet: DINO ViT-S/8 and 192 corners.
task: polygon
model:
  encoder: {pretrained: facebook/dino-vits8}
train: {epochs: 500, global_batch: 24, micro_batch: 3, compile: gpu}
optim: {lr: 4.0e-4, betas: [0.9, 0.95], weight_decay: 1.0e-4, schedule: linear, warmup: 0.05}
precision: bf16
checkpoint: {every: epoch, keep_lowest: loss, keep_highest: iou}
log: {every: 10}
