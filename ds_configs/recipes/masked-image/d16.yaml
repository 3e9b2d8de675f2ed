# Published phase 1 at depth 16: 310M parameters, on the published tokenizer.
task: masked-image
tokenizer: {weights: weights/vae_ch160v4096z32.pth}
model: {depth: 16, gate_init: 1.0e-3}
train: {epochs: 200, global_batch: 768, micro_batch: 24, compile: gpu}
optim:
  lr: 3.0e-4
  betas: [0.9, 0.95]
  weight_decay: 0.05
  clip: 2.0
  warmup: 0.02
  warmup_ratio: 0.005
  hold: 0.05
  final_ratio: 0.1
sampling: {guidance: 1.7, top_k: 1000}
deepspeed: zero1
precision: bf16
log: {every: 10}
