# As base, but the MLM head answers "true" or "false" in place of a matching head.
extends: video-text/base
model: {variant: unified}
