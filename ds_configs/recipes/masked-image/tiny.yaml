# Phase 1 at a size for a CPU. Pass tokenizer.weights=RUN, a run of tiny-tokenizer.
task: masked-image
inputs: {size: 32, scales: [1, 2, 3, 4, 6, 8]}
tokenizer: {widths: [16, 32, 32], blocks: 1, channels: 8, codes: 256, decay: 0.95}
model: {depth: 4, heads: 2, branch_blocks: 2, gate_init: 1.0}
data: {workers: 0}
train: {steps: 1500, global_batch: 32, micro_batch: 16}
optim: {lr: 3.0e-3, betas: [0.9, 0.95], weight_decay: 0.05, clip: 2.0, warmup: 0.02, hold: 0.3, final_ratio: 0.02}
sampling: {guidance: 1.7, top_k: 64}
checkpoint: {every: 500}
eval: {every: 500}
