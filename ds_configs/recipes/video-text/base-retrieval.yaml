# Retrieval fine-tuning with the published MSR-VTT settings. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base
inputs: {frames: 5, text_tokens: 25}
objective: {kind: retrieval}
train: {epochs: 10, global_batch: 160, micro_batch: 20}
eval: {every: epoch}
