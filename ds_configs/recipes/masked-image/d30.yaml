# Published phase 1 at depth 30: 2.0B parameters.
extends: masked-image/d16
model: {depth: 30, gate_init: 1.0e-5}
train: {epochs: 350, global_batch: 1024, micro_batch: 16}
optim: {lr: 3.2e-4, final_ratio: 0.01, final_weight_decay: 0.08}
sampling: {guidance: 1.6, top_k: 650}
