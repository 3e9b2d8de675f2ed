# Sized for a CPU and generated shapes. Photos want size=224.
task: examples.classify
model: facebook/dinov2-small
size: 56
data: {workers: 1}
train: {steps: 100, global_batch: 32, micro_batch: 16}
optim: {lr: 3.0e-5, weight_decay: 0.01, clip: 1.0, warmup: 0.1, no_decay: ['*.bias', '*norm*']}
deepspeed: zero2
