# Published stage 1: CLIP's ViT-L/14 as a masked autoencoder of touch.
task: touch-align
objective: {stage: 1}
data: {mix: pooled}
train: {epochs: 20, global_batch: 256, micro_batch: 32, compile: gpu}
optim: {lr: 2.0e-4, betas: [0.9, 0.99], weight_decay: 0.1, schedule: cosine, warmup: 0.05}
deepspeed: zero1
precision: bf16
log: {every: 10}
