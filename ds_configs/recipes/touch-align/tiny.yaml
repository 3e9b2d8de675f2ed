# Stage 2 from scratch, at a size for a CPU. Needs no download.
task: touch-align
model:
  clip: null
  vision: {width: 96, layers: 3, heads: 4, size: 48, patch: 8}
  text: {width: 64, layers: 2, heads: 4, vocabulary: 512}
  decoder: {width: 48, layers: 1, heads: 2}
  embedding: 64
data: {mix: pooled, workers: 0}
train: {steps: 3000, global_batch: 64, micro_batch: 32}
optim: {lr: 1.5e-3, betas: [0.9, 0.99], weight_decay: 0.1, clip: 1.0, schedule: cosine, warmup: 0.05}
checkpoint: {every: 1000}
eval: {every: 1000}
