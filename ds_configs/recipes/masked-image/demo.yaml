# A few minutes of tiny, for `ds-train demo`. Its evaluation downloads no feature model.
extends: masked-image/tiny
train: {steps: 400}
quality: {samples: 0}
