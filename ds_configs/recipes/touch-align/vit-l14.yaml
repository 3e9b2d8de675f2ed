# Published stage 2: alignment with vision and text, and across sensors. Pass init.weights=STAGE1.
extends: touch-align/vit-l14-stage1
objective: {stage: 2}
train: {epochs: 12}
optim: {warmup: 0.0833333334}
