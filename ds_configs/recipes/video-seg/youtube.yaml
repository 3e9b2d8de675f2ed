# Ref-YouTube-VOS alone, with frozen text.
extends: video-seg/joint
model:
  text: {frozen: true}
