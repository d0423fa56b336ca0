"""Runs in PyTorch's Python: fetches the published weights, and writes the ONNX files of the models that it is given."""

import os
import sys

import torch
import twins
from huggingface_hub import hf_hub_download
from transformers import DynamicCache, GPT2LMHeadModel

FILES = {
    "encoder.safetensors": ("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"),
    "encoder.onnx": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "decoder.safetensors": ("distilbert/distilgpt2", "model.safetensors"),
    "resnet.safetensors": ("timm/resnet18.a1_in1k", "model.safetensors"),
}


class OneToken(torch.nn.Module):
    """Takes the keys and values so far, and gives them back one longer."""

    def __init__(self):
        super().__init__()
        self.net = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager").eval()

    def forward(self, token, position, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        seen = torch.zeros(1, 1, 1, 1)  # a mask that hides nothing
        scores = self.net(token, past_key_values=cache, position_ids=position, attention_mask=seen).logits
        return scores, *(x for layer in cache.layers for x in (layer.keys, layer.values))


for name, (model, file) in FILES.items():
    if not os.path.exists(name):
        os.symlink(hf_hub_download(model, file), name)
if "decoder" in sys.argv and not os.path.exists("decoder.onnx"):
    names, example = [f"past{n}" for n in range(12)], [torch.zeros(1, 12, 3, 64) for _ in range(12)]
    options = {"input_names": ["token", "position", *names], "dynamic_axes": {x: {2: "seen"} for x in names}}
    torch.onnx.export(
        OneToken(), (torch.tensor([[1]]), torch.tensor([[3]]), *example), "decoder.onnx", dynamo=False, **options
    )
for name in {"resnet", "mobile"} & set(sys.argv):
    net = twins.with_weights(getattr(twins, name)(), f"{name}.npz")
    options = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), f"{name}.onnx", dynamo=False, **options)
