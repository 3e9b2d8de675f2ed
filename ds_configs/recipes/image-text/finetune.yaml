# Fine-tune both towers of a pretrained dual encoder.
task: image-text
model: google/siglip-base-patch16-224
data: {mix: pooled, workers: 8}
train: {epochs: 3, global_batch: 1024, micro_batch: 128, compile: gpu}
optim: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0, schedule: cosine, warmup: 0.05}
precision: bf16
