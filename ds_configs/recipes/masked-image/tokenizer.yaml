# Trains a tokenizer of the published size, 109M parameters, for a new domain.
task: masked-image
objective: {phase: tokenizer}
train: {epochs: 20, global_batch: 128, micro_batch: 8, compile: gpu}
optim: {lr: 1.0e-4, betas: [0.9, 0.95], clip: 1.0, warmup: 0.01, schedule: cosine, final_ratio: 0.1}
precision: bf16
log: {every: 10}
