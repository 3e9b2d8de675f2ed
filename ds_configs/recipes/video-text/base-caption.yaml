# The published MSR-VTT captioning. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base-unified
inputs: {frames: 4, text_tokens: 50}
objective: {kind: caption}
train: {epochs: 20}
eval: {every: epoch}
