"""`configs/fashion_mnist.toml` as a PyTorch script, with the data held whole in tensors."""

import gzip
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

EPOCHS, BATCH, VALID = 4, 64, 3000
folder, layout = Path(sys.argv[1]), getattr(torch, sys.argv[2])


def read(split):
    images, labels = (
        torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes())[header:], "u1"))
        for name, header in [
            (f"{split}-images-idx3-ubyte.gz", 16),
            (f"{split}-labels-idx1-ubyte.gz", 8),
        ]
    )
    return images.reshape(-1, 1, 28, 28).float(), labels.long()


def block(inputs, outputs, pools):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), *[nn.MaxPool2d(2)] * pools, nn.ReLU(inplace=True)]


@torch.inference_mode()
def accuracy(images, labels):
    model.eval()
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(256)])
    return (guesses == labels).float().mean().item()


torch.manual_seed(0)
(images, labels), (test_images, test_labels) = read("train"), read("t10k")
images, test_images = ((x - images.mean()) / images.std() for x in (images, test_images))
valid, train = torch.randperm(len(images)).split([VALID, len(images) - VALID])

head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
model = nn.Sequential(*block(1, 16, True), *block(16, 48, True), *block(48, 64, False), *head)
model = model.to(memory_format=layout)
optimizer = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.05, fused=True)
steps = EPOCHS * math.ceil(len(train) / BATCH)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer,
    lambda step: (
        5 * (step + 1) / steps
        if 5 * step < steps
        else (1 + math.cos(math.pi * (step / steps - 0.2) / 0.8)) / 2
    ),
)

for _ in range(EPOCHS):
    model.train()
    for rows in train[torch.randperm(len(train))].split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    print(accuracy(images[valid], labels[valid]), file=sys.stderr)
print(json.dumps({"test": {"accuracy": accuracy(test_images, test_labels)}}))
