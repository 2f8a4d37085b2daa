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


ON_A_GPU = bj.Autodiff(AsOnAGpu())
IN_JNP = bj.Autodiff(AsOnAGpu(forbid="cudnn"))
IN_TINY_BLOCKS = bj.Autodiff(AsOnAGpu(force="large_blocks", forbid="cudnn", max_block_size=2))
PRECOMPUTING = bj.Autodiff(AsOnAGpu(force="precomputed_grads", max_block_size=2))
