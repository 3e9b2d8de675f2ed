# The whole architecture at a size that learns generated clips on a CPU. Needs no download.
task: video-text
model:
  video: {size: nano, drop_path: 0.1}
  text: {pretrained: null, width: 96, layers: 2, heads: 3}
  init_std: 0.06
inputs: {frames: 4, size: 56, crop: clip, text_tokens: 24}
objective: {temperature: 1.0}
data: {workers: 0}
train: {steps: 1200, global_batch: 16, micro_batch: 8}
optim: {lr: 1.0e-3, betas: [0.9, 0.98], weight_decay: 1.0e-3, clip: 1.0, warmup: 0.05}
checkpoint: {every: 200}
eval: {every: 200}
