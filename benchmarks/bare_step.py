"""A bare script: import torch, DeepSpeed and transformers, and take one step of chat/tiny's size.

With the argument `tuned`, it turns off garbage collection and `torch.compile`, which both slow its imports.
"""

import gc
import os
import sys

if "tuned" in sys.argv:
    gc.disable()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

import deepspeed
import torch
import transformers

deepspeed.ops.__compatible_ops__ = {}  # Otherwise a CPU spends minutes on compiling a collective.
config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=128, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config)
settings = {"train_batch_size": 4, "zero_optimization": {"stage": 1}}
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo", auto_mpi_discovery=False)
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)[
    0
]
tokens = torch.randint(256, (4, 512), device=engine.device)
loss = engine(input_ids=tokens, labels=tokens).loss
engine.backward(loss)
engine.step()
print(f"step 1/1  loss {loss.item():.4f}", flush=True)
os._exit(0)
