# A few minutes of tiny, for `ds-train demo`.
extends: touch-align/tiny
train: {steps: 800}
