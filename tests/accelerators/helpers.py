import dataclasses

import burnjax as bj
from burnjax import extend


class AsOnAGpu(extend.XlaBackend):
    """Every platform gets a GPU's rows, and none a CPU's."""

    algorithms = tuple(
        dataclasses.replace(row, platform=None)
        for row in extend.XlaBackend.algorithms
        if row.platform != "cpu"
    )


_NOT_JNP = ("cudnn", "*triton")
IN_CUDNN = bj.Autodiff(AsOnAGpu(forbid="*triton"))
IN_JNP = bj.Autodiff(AsOnAGpu(forbid=_NOT_JNP))
IN_TINY_BLOCKS = bj.Autodiff(AsOnAGpu(force="large_blocks", forbid=_NOT_JNP, max_block_size=2))
PRECOMPUTING = bj.Autodiff(AsOnAGpu(force="precomputed_grads", forbid=_NOT_JNP, max_block_size=2))
