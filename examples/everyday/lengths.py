"""How long each batch of an epoch is."""

import random


def lengths(longest, batches):
    draw = random.Random(0)
    return [draw.randint(max(2, longest // 4), longest) for _ in range(batches)]
