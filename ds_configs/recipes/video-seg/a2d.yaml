# A2D-Sentences alone, with frozen text.
extends: video-seg/youtube
inputs: {short_side: 320, long_side: 576}
train: {epochs: 40, global_batch: 4}
# After epoch 15.
optim: {lr: 5.0e-5, milestones: [0.375], gamma: 0.2}
checkpoint: {keep_highest: ap}
