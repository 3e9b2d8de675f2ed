# The published recipe for the Massachusetts roads: the same model, with open lines as its targets.
extends: polygon/vit-s8
inputs: {shapes: lines}
checkpoint: {keep_highest: topology/iou}
