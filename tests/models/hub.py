"""Tiny pretrained folders, and a stand-in for the Hub on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import threading
from pathlib import Path

import huggingface_hub.constants
import tokenizers

from burnjax import models
from tests.models.tiny import tiny

WORDS = "<pad> <unk> <s> </s> user assistant : good bad film plot tools end".split()  # noqa: SIM905
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
OLD, NEW = "a" * 40, "b" * 40


def update(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


def write_pretrained(folder, name="llama", *, config=None, generation=None, **settings):
    models.save_pretrained(tiny(name), folder := Path(folder))
    update(folder / "config.json", **config or {})
    (folder / "generation_config.json").unlink(missing_ok=True)
    if generation is not None:
        update(folder / "generation_config.json", **generation)
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, body = self.server, b""
        hub.requests.append(self.path)
        name, _, rest = self.path.strip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.main if revision == "main" else revision
        if file == hub.breaks_at:
            status, headers = 403, {"X-Error-Message": "The quota is spent."}
        elif name == "some/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Restricted."}
        elif name != "some/model":
            status, headers = 404, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "No repo."}
        elif commit not in hub.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound", "X-Error-Message": "No rev"}
        elif not (path := hub.commits[commit] / file).is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        else:
            body = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if body and self.server.moves_to:
            self.server.main = self.server.moves_to
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """`some/model` has the folders in `commits`. After a download, `main` becomes `moves_to`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.commits, hub.requests, hub.main, hub.moves_to, hub.breaks_at = {}, [], OLD, None, None
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
