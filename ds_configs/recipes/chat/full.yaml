# Fine-tune all of a language model's weights, or all but a vision-language model's tower.
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 2048
data: {mix: pooled, workers: 2}
train: {epochs: 2, global_batch: 8, micro_batch: 1, compile: gpu}
optim: {lr: 2.0e-5, clip: 1.0, schedule: cosine, warmup: 0.03}
deepspeed: zero1
precision: bf16
eval: {previews: 4}
