# Train LoRA adapters on every linear layer of both towers, and nothing else.
extends: image-text/finetune
lora: {rank: 16}
optim: {lr: 2.0e-4}
