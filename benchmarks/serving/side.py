"""One side of `bench_serving.py`: `side.py WAY JOB`. For each line that it reads, it does the job once and reports."""

import json
import os
import sys
import time

import numpy as np

way, job = sys.argv[1:]
model, _, batch = job.partition(" ")
random, cores = np.random.default_rng(0), len(os.sched_getaffinity(0))
PROMPT, NEW_TOKENS = [464, 3139, 286, 4881, 318], 40  # "The capital of France is"

if way == "kbuild":
    import kbuild

    served = kbuild.load(f"kernel_meta/{model}.so")
elif way == "ONNX Runtime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    session = onnxruntime.InferenceSession(f"{model}.onnx", options, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
else:
    import torch
    from transformers import GPT2LMHeadModel

    net = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()


def requests():
    if model != "encoder":
        return [[random.standard_normal((1, 3, 224, 224), np.float32)] for _ in range(8)]
    lengths = np.clip(random.lognormal(3.1, 0.6, (32 // int(batch) + 4, int(batch))), 4, 128).astype(int)
    masks = [(np.arange(some.max()) < some[:, None]).astype(np.int64) for some in lengths]
    return [[random.integers(1000, 30000, mask.shape) * mask, mask] for mask in masks]


def answers(work):
    for request in work:
        if way == "kbuild":
            yield served(*request)[0]
        else:
            yield session.run(None, dict(zip(names, [*request, np.zeros_like(request[0])])))[0]


def tokens(_):
    """Greedy. The prompt goes in a token at a time, too."""
    state = served.open() if way == "kbuild" else None
    past = [np.zeros((1, 12, 0, 64), np.float32)] * 12 if way == "ONNX Runtime" else None
    for position in range(len(PROMPT) + NEW_TOKENS):
        if position < len(PROMPT):
            token = PROMPT[position]
        if way == "kbuild":
            (scores,) = state([token], [position])
        elif way == "ONNX Runtime":
            scores, *past = session.run(None, dict(zip(names, [np.array([[token]]), np.array([[position]]), *past])))
        else:
            with torch.inference_mode():
                found = net(torch.tensor([[token]]), past_key_values=past, use_cache=True)
            scores, past = found.logits.numpy(), found.past_key_values
        yield np.array([token := int(scores.argmax())])


work, do = requests(), tokens if model == "decoder" else answers
next(do(work))
print("{}", flush=True)
for _ in sys.stdin:
    started, results = time.perf_counter(), list(do(work))
    seconds = (time.perf_counter() - started) / len(results)
    with open("/proc/self/status") as lines:
        memory = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
    sample = [x for result in results for x in result.ravel()[:4].tolist()]
    print(json.dumps({"seconds": seconds, "memory": memory, "sample": sample}), flush=True)
