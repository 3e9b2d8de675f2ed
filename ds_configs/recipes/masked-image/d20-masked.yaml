# Published phase 2 at depth 20. Pass init.weights=RUN.
extends: masked-image/d20
objective: {phase: masked}
train: {epochs: 100}
