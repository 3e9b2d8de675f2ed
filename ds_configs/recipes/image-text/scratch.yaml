# SigLIP B/16 from random weights.
extends: image-text/finetune
from_scratch: true
train: {epochs: 32, global_batch: 16384, micro_batch: 256}
optim: {lr: 1.0e-3}
