# Stage 1 at the size of tiny.
extends: touch-align/tiny
objective: {stage: 1}
train: {steps: 500}
