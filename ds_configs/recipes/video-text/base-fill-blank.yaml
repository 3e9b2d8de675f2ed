# The published LSMDC fill-in-the-blank fine-tuning. Pass init.weights=PRETRAINING_RUN.
extends: video-text/base-open-qa
inputs: {text_tokens: 25}
train: {epochs: 10}
