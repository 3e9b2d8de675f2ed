# A small CLIP, which learns generated shapes and their captions on a CPU. Needs no download.
task: image-text
size: {width: 64, layers: 2, heads: 4, image: 48, patch: 8, vocabulary: 256}
inputs: {max_tokens: 16, prompts: "a large {}"}
data: {mix: pooled, workers: 0}
train: {steps: 1000, global_batch: 64, micro_batch: 32}
optim: {lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.05, clip: 1.0, schedule: cosine, warmup: 0.1}
eval: {every: 250, micro_batch: 64}
