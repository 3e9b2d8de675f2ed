# Train LoRA adapters on every linear layer of the language model, and nothing else.
extends: chat/full
lora: {rank: 16}
optim: {lr: 2.0e-4}
