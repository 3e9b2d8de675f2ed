# A few minutes of tiny, for `ds-train demo`.
extends: chat/tiny
train: {steps: 500}
