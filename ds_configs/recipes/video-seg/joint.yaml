# Published joint training on RefCOCO/+/g, as warped clips, and Ref-YouTube-VOS: Video Swin Tiny and RoBERTa-base.
task: video-seg
model:
  video: {size: tiny, weights: weights/swin_tiny_patch244_window877_kinetics400_1k.pth}
  text: {pretrained: FacebookAI/roberta-base}
inputs: {frames: 8, short_side: 360, long_side: 640}
train: {epochs: 30, global_batch: 8, micro_batch: 1, compile: gpu}
# After epoch 20 of 30.
optim: {lr: 1.0e-4, weight_decay: 1.0e-4, clip: 0.1, schedule: step, milestones: [0.6666666667]}
precision: bf16
checkpoint: {every: epoch, keep_highest: j_and_f}
log: {every: 10}
