# Ref-YouTube-VOS after pretraining. Pass init.weights=PRETRAINING_RUN.
extends: video-seg/youtube
init: {replace: [class_heads]}
train: {epochs: 20}
optim: {milestones: [0.5]}
