# Published phase 1 at depth 24: 1.0B parameters.
extends: masked-image/d16
model: {depth: 24, gate_init: 1.0e-4}
train: {epochs: 350}
optim: {lr: 2.4e-4, final_ratio: 0.01}
sampling: {guidance: 2.1, top_k: 900}
