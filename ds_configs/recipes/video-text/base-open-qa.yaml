# The published MSRVTT-QA fine-tuning, through the MLM head. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base-unified
# The question has 25 tokens, and its prompt three more.
inputs: {frames: 5, text_tokens: 28}
objective: {kind: open-qa}
train: {epochs: 8}
eval: {every: epoch}
