# A few minutes of tiny, for `ds-train demo`.
extends: video-text/tiny
train: {steps: 400}
optim: {schedule: constant, warmup: 30}
checkpoint: {every: 200}
eval: {every: 200}
