# The whole architecture, at a size that learns generated clips on a CPU. Needs no download.
task: video-text
model:
  video: {size: nano, drop_path: 0.05}
  # At this size, dropout in the heads delays matching by hundreds of steps.
  text: {pretrained: null, width: 64, layers: 2, heads: 4, dropout: 0.0}
  init_std: null
inputs: {frames: 3, size: 56, crop: clip, text_tokens: 24}
objective: {temperature: 0.3}
data: {workers: 0}
train: {steps: 4000, global_batch: 16, micro_batch: 8}
optim: {lr: 4.0e-4, betas: [0.9, 0.98], weight_decay: 1.0e-3, clip: 1.0, warmup: 0.01}
checkpoint: {every: 500}
eval: {every: 500}
