import json

import numpy as np
import optax

import burnjax as bj
from burnjax import data, train
from tests.helpers import normal

X, Y = normal(11, 4), np.arange(11) % 4
ONES = [np.ones(1)] * 3


class Scalar(bj.Module):
    w: bj.Param


def scalar(w=0.0):
    return Scalar(bj.Param(w))


def squared_error(model, targets):
    return train.Output((model.w.value - targets) ** 2 / 2)


def loader(batch_size=4, **options):
    return data.DataLoader(data.ArrayDataset(X, Y), batch_size, **options)


def learner(loss=train.classification, optimizer=None, **options):
    return train.Learner(loss, optimizer or optax.sgd(0.1), **{"progress": False, **options})


def lines_of(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def saved_steps(directory):
    return sorted(int(x.stem[5:]) for x in directory.glob(f"checkpoints/step-{'?' * 10}.safe*"))


class AtStep(train.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, progress):
        if progress.step == self.step:
            self.action(progress)


def crash(progress):
    raise RuntimeError("crash")
