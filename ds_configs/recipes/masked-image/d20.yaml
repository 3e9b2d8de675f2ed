# Published phase 1 at depth 20: 601M parameters.
extends: masked-image/d16
model: {depth: 20}
train: {epochs: 250}
sampling: {guidance: 1.9, top_k: 950}
