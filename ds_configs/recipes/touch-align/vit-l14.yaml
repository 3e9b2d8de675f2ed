# Published stage 2: alignment with vision and text, and across sensors. Pass init.weights=STAGE1.
extends: touch-align/vit-l14-stage1
objective: {stage: 2}
# A micro-batch supplies the negatives, so it keeps the published size.
train: {epochs: 12, micro_batch: 64}
optim: {warmup: 0.0833333334}
