# A few minutes of tiny, for `ds-train demo`.
extends: video-seg/tiny
inputs: {short_side: 56}
train: {steps: 500}
