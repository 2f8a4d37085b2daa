"""A Llama in llama.cpp, whose `llama-server` must be on the PATH. `gguf` converts the model."""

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

import gguf
import numpy as np

from benchmarks.contenders.repeated import Repeated
from burnjax import models
from burnjax.models._internal import find_pretrained
from burnjax.store._internal import read_tensors

_TYPES = {None: "F32", 8: "Q8_0", 4: "Q4_0"}
_START_SECONDS = 60


def _write_gguf(name: str, folder: Path, bits: int | None) -> Path:
    models.save_pretrained(models.from_pretrained(name, dtype="float32"), folder)
    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    tokenizer = json.loads(find_pretrained(name).files.first_of("tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]

    writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, array in read_tensors(folder / "model.safetensors")[0].items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # Its RoPE turns pairs, not halves.
            halves = array.reshape(-1, 2, config["hidden_size"] // heads // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType[_TYPES[bits if array.ndim == 2 else None]]
        tensor = gguf.quantize(np.ascontiguousarray(array), kind)
        writer.add_tensor(names.get_name(key, (".weight",)), tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
        command = ["llama-server", "--model", _write_gguf(name, Path(folder), bits)]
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
