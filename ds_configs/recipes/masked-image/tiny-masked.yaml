# Phase 2 from a tiny run. Pass init.weights=RUN.
extends: masked-image/tiny
objective: {phase: masked}
train: {steps: 400}
