# One head learns to retrieve, caption, answer and choose, from scratch on generated clips. Needs no download.
extends: video-text/tiny
model:
  variant: unified
  video: {drop_path: 0.0}
  text: {layers: 4}
inputs: {text_tokens: 32}
objective:
  kind: [retrieval, caption, open-qa, choice]
  hard_negatives: true
  every_token: true
train: {steps: 3000, global_batch: 64, micro_batch: 32}
optim: {lr: 1.0e-3}
eval: {every: 0}
