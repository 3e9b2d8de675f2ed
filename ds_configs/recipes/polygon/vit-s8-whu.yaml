# The published recipe for WHU, whose tiles have fewer corners.
extends: polygon/vit-s8
model: {slots: 144}
