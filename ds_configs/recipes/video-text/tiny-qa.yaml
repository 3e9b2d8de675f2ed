# Question answering from a tiny run. Pass init.weights=RUN.
extends: video-text/tiny
objective: {kind: qa}
init: {replace: [match_head.output]}
train: {steps: 300}
optim: {lr: 5.0e-4}
