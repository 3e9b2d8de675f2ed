# A few minutes of tiny, for launch/demo.sh.
extends: touch-align/tiny
train: {steps: 800}
