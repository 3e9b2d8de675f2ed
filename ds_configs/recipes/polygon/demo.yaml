# A few minutes of tiny, for `ds-train demo`.
extends: polygon/tiny
train: {steps: 1000}
