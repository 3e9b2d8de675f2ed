# Published phase 2 at depth 24. Pass init.weights=RUN.
extends: masked-image/d24
objective: {phase: masked}
train: {epochs: 100}
