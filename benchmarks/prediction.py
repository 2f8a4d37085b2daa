"""Predicting one row and a batch with a pretrained model, beside ONNX Runtime."""

import argparse
import functools

import numpy as np

from benchmarks import measuring

_RNG, _MINILM = np.random.default_rng(0), "sentence-transformers/all-MiniLM-L6-v2"
_WORKLOADS = {
    "resnet50": ("microsoft/resnet-50", _RNG.standard_normal((8, 3, 224, 224), np.float32)),
    "minilm": (_MINILM, _RNG.integers(1000, 9000, (32, 64), np.int32)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    for name, batch in map(_WORKLOADS.get, args.workloads):
        for rows in (batch[:1], batch):
            start = functools.partial(measuring.start_in, "prediction_in_burnjax")
            starts = {
                "burnjax": functools.partial(start, "jitted", name, rows),
                "onnxruntime": functools.partial(start, "in_onnx_runtime", name, rows),
            }
            results = measuring.take_turns(starts, args.rounds)
            measuring.check_same_losses(results, "float32")
            print(f"\n{name}, {rows.shape}")
            measuring.report(results, "onnxruntime", "rows/s", len(rows))


if __name__ == "__main__":
    main()
