# The published TGIF-Action fine-tuning for multiple choice. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base-unified
inputs: {frames: 5, text_tokens: 100}
objective: {kind: choice}
train: {epochs: 56, global_batch: 160, micro_batch: 20}
eval: {every: epoch}
