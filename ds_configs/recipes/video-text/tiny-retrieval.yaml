# Retrieval fine-tuning of a tiny run. Pass init.weights=RUN.
extends: video-text/tiny
objective: {kind: retrieval}
train: {steps: 100}
optim: {lr: 2.0e-4}
eval: {every: 0}
