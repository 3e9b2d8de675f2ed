# Published phase 2 at depth 16. Pass init.weights=RUN.
extends: masked-image/d16
objective: {phase: masked}
train: {epochs: 100}
