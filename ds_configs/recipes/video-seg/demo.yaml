# A few minutes of tiny, for launch/demo.sh.
extends: video-seg/tiny
inputs: {short_side: 56}
train: {steps: 500}
