# A few minutes of tiny, for launch/demo.sh.
extends: video-seg/tiny
train: {steps: 1000}
