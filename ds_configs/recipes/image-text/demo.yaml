# A minute or two of tiny, for `ds-train demo`.
extends: image-text/tiny
train: {steps: 500}
