# The tiny model on roads, for `ds-shard generate roads`.
extends: polygon/tiny
inputs: {shapes: lines}
checkpoint: {keep_highest: topology/iou}
