# A2D-Sentences after pretraining. Pass init.weights=PRETRAINING_RUN.
extends: video-seg/a2d
init: {replace: [class_heads]}
train: {epochs: 20, global_batch: 8, micro_batch: 1}
optim: {lr: 3.0e-5, schedule: constant, milestones: []}
