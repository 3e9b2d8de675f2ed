# Published pretraining: Video Swin Base and BERT-base, with MLM and a matching head.
task: video-text
model:
  video: {size: base, weights: weights/swin_base_patch244_window877_kinetics600_22k.pth}
  text: {pretrained: google-bert/bert-base-uncased}
inputs: {frames: 4, size: 224, crop: frame, text_tokens: 32}
objective: {kind: pretrain, mask_probability: 0.15, candidates: 4, temperature: 0.05}
data: {mix: sequential}
train: {epochs: 10, global_batch: 192, micro_batch: 24, compile: gpu}
optim: {lr: 2.0e-5, betas: [0.9, 0.98], weight_decay: 1.0e-3, clip: 1.0, warmup: 0.1, min_lr: 1.0e-8}
deepspeed: zero1
precision: bf16
eval: {every: dataset}
log: {every: 10}
