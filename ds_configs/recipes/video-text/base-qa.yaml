# Open-ended QA fine-tuning, with pretraining's optimizer settings. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base
inputs: {frames: 5}
objective: {kind: qa}
init: {replace: [match_head.output]}
eval: {every: epoch}
