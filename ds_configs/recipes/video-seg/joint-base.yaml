# Joint training with Video Swin Base.
extends: video-seg/joint
model:
  video: {size: base, weights: weights/swin_base_patch244_window877_kinetics400_22k.pth}
