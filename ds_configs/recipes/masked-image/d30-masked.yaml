# Published phase 2 at depth 30. Pass init.weights=RUN.
extends: masked-image/d30
objective: {phase: masked}
train: {epochs: 100}
