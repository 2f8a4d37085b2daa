"""A Llama in llama.cpp, whose `llama-server` must be on the PATH."""

import json
import multiprocessing.util
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks.contenders.repeated import Repeated
from burnjax import models

_DTYPES = {None: "float32", 8: "q8_0", 4: "q4_0"}
_START_SECONDS = 60


def decode(name: str, prompt: Any, steps: int, bits: int | None) -> Repeated:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = {"prompt": prompt[0].tolist(), "n_predict": steps, "temperature": 0, "top_k": 1}
    body |= {"samplers": ["top_k"], "cache_prompt": False, "return_tokens": True}

    def step() -> int:
        url, data = f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
        with opener.open(url, data) as reply:
            tokens = json.load(reply)["tokens"]
        assert len(tokens) == steps
        return sum(tokens) + int(prompt.sum())

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        models.save_gguf(models.from_pretrained(name), path, dtype=_DTYPES[bits])
        command = ["llama-server", "--model", path]
        command += ["--host", "127.0.0.1", "--port", str(port), "--threads", str(os.cpu_count())]
        command += ["--ctx-size", "256", "--parallel", "1", "--cache-ram", "0"]
        server = subprocess.Popen([*command, "--log-disable"])
        multiprocessing.util.Finalize(None, server.kill, exitpriority=0)  # A worker skips atexit.
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                opener.open(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
    return Repeated(step, pid=server.pid)
