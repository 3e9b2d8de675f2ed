# The whole architecture, at a size that learns generated clips on a CPU. Needs no download.
task: video-seg
model:
  video: {size: nano, drop_path: 0.0, lr_scale: 0.5}
  text: {pretrained: null, width: 64, layers: 1, heads: 4, vocabulary: 512, lr_scale: 0.2}
  width: 64
  heads: 2
  mlp: 128
  layers: 2
  queries: 3
  dropout: 0.0
# 84×112 fills Swin's windows exactly.
inputs: {frames: 2, short_side: 84, long_side: 168}
objective: {box: 0.5, giou: 0.5}
data: {workers: 0}
train: {steps: 1000, global_batch: 8, micro_batch: 4}
optim: {lr: 1.0e-3, weight_decay: 1.0e-4, clip: 0.1, schedule: cosine, warmup: 0.02}
checkpoint: {every: 500, keep_highest: j_and_f}
eval: {every: 500}
