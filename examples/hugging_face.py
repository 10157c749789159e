"""One line makes a Hugging Face model use the fused ops, and it writes the same text.

    python examples/hugging_face.py [a model's name or folder]

Needs `torch` and `transformers`. The default model is a download of 270 MB.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cupy_act as ca

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
# float32, because in 16 bits our different rounding may change the choice between two nearly tied words.
# No kernels from the Hub, because `patch` leaves a module that has one.
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).to(device)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)

print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
print(ca.patch(model))
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
