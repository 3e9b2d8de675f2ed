# A small Llama on bytes, which learns generated conversations on a CPU. Needs no download.
task: chat
size: {width: 128, layers: 3, heads: 4}
max_length: 512
generation: {max_tokens: 48}
data: {mix: pooled, workers: 0}
train: {steps: 1500, global_batch: 4, micro_batch: 2}
optim: {lr: 2.0e-3, betas: [0.9, 0.95], clip: 1.0, warmup: 0.05}
eval: {every: 500, micro_batch: 16, previews: 4}
