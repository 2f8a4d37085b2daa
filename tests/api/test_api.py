"""The keys, flags and stored names of each release. Never change what `released/` holds."""

import json
from pathlib import Path

import pytest

from tests.api import surface

RELEASES = sorted(Path(__file__).parent.glob("released/*.json"))
# Defaults that have changed on purpose, each with an upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {
    "command generate": {"--tokens": "None", "--temperature": "None", "--top-p": "None"},
    "config data csv": {"missing": "None"},
    "config data image_table": {"missing": "None"},
}


def by_kind(parameters):
    """Return those that can be given by position, in order, and the default of each name."""
    stars = [at for at, each in enumerate(parameters) if each.startswith("*")]
    leading = parameters[: stars[0]] if stars else parameters
    defaults = {each.partition("=")[0]: each.partition("=")[2] for each in parameters}
    positional = [each.partition("=")[0] for each in leading]
    return positional, {name: x for name, x in defaults.items() if name != "*"}


def accepts_every_call(new, old):
    (old_places, old_defaults), (new_places, new_defaults) = by_kind(old), by_kind(new)
    added = {name: x for name, x in new_defaults.items() if name not in old_defaults}
    return (
        new_places[: len(old_places)] == old_places
        and all(name in new_defaults for name in old_defaults)
        and all(x in ("", new_defaults[name]) for name, x in old_defaults.items())
        and all(added.values())
    )


def is_kept(name, old, new):
    if name.startswith("leaves ") or name == "checkpoint tensors":
        return old == new
    if name.endswith((" choices", " keys")):
        return {*old} <= {*new}
    changed, keys = CHANGED_DEFAULTS.get(name, {}), [each.partition("=")[0] for each in old]
    old = [f"{k}={changed[k]}" if k in changed else x for k, x in zip(keys, old, strict=True)]
    return accepts_every_call(new, old)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_there(release):
    today = surface.describe()
    broken = {
        name: {"released": old, "today": today.get(name, "gone")}
        for name, old in json.loads(release.read_text()).items()
        if name not in today or not is_kept(name, old, today[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("x y=1 * z=2", True),
        ("x y=1 w=0 * z=2 v=3", True),
        ("x=0 y=1 z=2", True),
        ("x y=2 * z=2", False),
        ("x y * z=2", False),
        ("x w=0 y=1 * z=2", False),
        ("x * y=1 z=2", False),
        ("x y=1", False),
        ("x y=1 * z=2 w", False),
        ("input y=1 * z=2", False),
    ],
)
def test_keys_and_flags_may_only_grow(new, is_compatible):
    assert accepts_every_call(new.split(), ["x", "y=1", "*", "z=2"]) == is_compatible
