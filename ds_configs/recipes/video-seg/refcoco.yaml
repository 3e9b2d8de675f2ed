# Pretraining on RefCOCO/+/g as stills.
extends: video-seg/joint
inputs: {warp_stills: false}
train: {global_batch: 64, micro_batch: 8}
# After epochs 15 and 20.
optim: {milestones: [0.5, 0.6666666667]}
checkpoint: {keep_highest: overall_iou}
