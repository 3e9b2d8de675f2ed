# The tokenizer at a size for 32-pixel pictures on a CPU. Needs no download.
extends: masked-image/tiny
objective: {phase: tokenizer}
train: {steps: 1000, global_batch: 16, micro_batch: 8}
optim: {lr: 3.0e-3, weight_decay: 0.0, clip: 1.0}
