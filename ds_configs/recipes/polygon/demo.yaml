# A few minutes of tiny, for launch/demo.sh.
extends: polygon/tiny
train: {steps: 1000}
