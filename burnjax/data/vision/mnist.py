"""MNIST and Fashion-MNIST, from a local folder or a checksummed download."""

import dataclasses
import hashlib
import http.client
import urllib.request
from os import PathLike
from pathlib import Path

from burnjax._utils.files import cache_dir, write_atomically
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data.datasets import LabelledImages
from burnjax.data.vision.idx import load_idx

_TIMEOUT_SECONDS = 30
_MAX_BYTES = 2**27
_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    classes: tuple[str, ...]
    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]  # The SHA-256 of each of _FILES.
    system_folder: Path | None = None


MNIST = Source(
    name="mnist",
    classes=tuple("0123456789"),
    mirrors=(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
    ),
    checksums=(
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)

FASHION_MNIST = Source(
    name="fashion_mnist",
    classes=(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
    mirrors=(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ),
    checksums=(
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    system_folder=Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist.
)


def load_mnist(path: str | PathLike[str] | None = None) -> LabelledImages:
    """Return MNIST (Y. LeCun, C. Cortes and C. Burges) from `path`, or by a cached download.

    Images are `[1, 28, 28]`, from 0 to 255.
    """
    return _load(MNIST, path)


def load_fashion_mnist(path: str | PathLike[str] | None = None) -> LabelledImages:
    """Return Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf), as `[1, 28, 28]` images of bytes.

    It comes from `path`, else from Debian's package, else by a cached download.
    """
    return _load(FASHION_MNIST, path)


def _load(source: Source, path: str | PathLike[str] | None) -> LabelledImages:
    folder = _local_or_downloaded(source) if path is None else path
    images = load_idx(folder)
    if len(images.classes) > len(source.classes):
        raise InputError(
            f"{folder} holds {len(images.classes)} classes, but {source.name} has "
            f"{len(source.classes)}. Read other IDX data with load_idx, or in a config with "
            "the kind 'idx'."
        )
    return dataclasses.replace(images, classes=source.classes)


def _local_or_downloaded(source: Source) -> Path:
    if source.system_folder and all((source.system_folder / name).is_file() for name in _FILES):
        return source.system_folder
    folder = cache_dir() / source.name
    for name, checksum in zip(_FILES, source.checksums, strict=True):
        _fetch(folder / name, checksum, source.mirrors)
    return folder


def _fetch(target: Path, sha256: str, mirrors: tuple[str, ...]) -> None:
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
