"""python -m benchmarks.update_estimate

The error of `update_norm` when it comes from a sample. A small GPT is trained on real text, with
as few sampled elements for each tensor as a large model would get.
"""

from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.overhead.training import Shape, Training
from normprobe.probe import updates

STEPS = 40
SHAPE = Shape(depth=2, width=512, batch=4, length=64, vocabulary=8192)
# Trainable tensors in Llama 2 7B, and in a model so large that each gets the least sample.
TENSORS = (291, 4096)


def word_batches():
    numbers = {}
    ids = [numbers.setdefault(word, len(numbers)) for word in " ".join(topics.values()).split()]
    text = torch.tensor(ids[: STEPS * SHAPE.batch * SHAPE.length + 1]) % SHAPE.vocabulary
    return torch.stack([part.view(STEPS, SHAPE.batch, -1) for part in (text[:-1], text[1:])], 1)


def sampled_copy(weights, tensors):
    elements = updates.SAMPLE_ELEMENTS // tensors * len(weights)
    with patch.multiple(updates, EXACT_BYTES=0, SAMPLE_ELEMENTS=elements):
        copy = updates.WeightCopy(weights)
    copy.take(weights)
    return copy


def main():
    training = Training(SHAPE)
    training.text = word_batches()
    weights = [p.detach() for p in training.model.parameters() if p.dim() > 1]
    errors = {tensors: [] for tensors in TENSORS}
    for _ in range(STEPS):
        before = [weight.double() for weight in weights]
        copies = {tensors: sampled_copy(weights, tensors) for tensors in TENSORS}
        training.step()
        exact = np.array([(w - b).norm() for w, b in zip(weights, before, strict=True)])
        for tensors, copy in copies.items():
            errors[tensors] += list(abs(np.array(copy.update_norms(weights)) / exact - 1))
    print("| Elements sampled from each matrix | Median error | 99th percentile | Largest |")
    print("|---|---|---|---|")
    for tensors, found in errors.items():
        cells = " | ".join(f"{error:.2%}" for error in np.percentile(found, [50, 99, 100]))
        print(f"| {updates.SAMPLE_ELEMENTS // tensors:,} | {cells} |")


if __name__ == "__main__":
    main()
