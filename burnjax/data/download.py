"""Checksummed downloads into the user's cache."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from burnjax._utils.files import write_atomically
from burnjax._utils.logging import logger
from burnjax.core import InputError

_TIMEOUT_SECONDS = 30
_MAX_BYTES = 2**27


def fetch(target: Path, sha256: str, mirrors: Sequence[str]) -> None:
    """Make sure that `target` has this checksum, trying each mirror's file of the same name."""
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
        return
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{target.name}"
        logger.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
            continue
        if (found := hashlib.sha256(content).hexdigest()) == sha256:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, content)
            return
        failures.append(f"{url}: its SHA-256 checksum is {found}, but expected {sha256}")
    advice = "Check the connection, or put the files in a folder and give its path."
    raise InputError("\n  ".join([f"Could not download {target.name}.", *failures, advice]))
