"""The commands. JAX is imported only after the arguments are parsed, so help is instant."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from burnjax import __version__

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _train(args)
    except KeyboardInterrupt:
        return _fail(
            "interrupted. Give the run's folder as --out, with --resume, to go on.", _INTERRUPTED
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="burnjax",
        description="Train models from config files.",
        epilog="The exit status is 0 on success, 2 for a fault in the config or data, "
        "and 1 for a failed run.",
    )
    parser.add_argument("--version", action="version", version=f"burnjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    train = commands.add_parser(
        "train",
        help="train a model and write a run folder",
        description="Train a model, write a run folder, and print the run's summary as JSON.",
        allow_abbrev=False,  # An abbreviation could stop working when a flag is added.
    )
    train.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    train.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key of the config, as in train.epochs=4; may be repeated",
    )
    train.add_argument(
        "--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)"
    )
    train.add_argument(
        "--resume", action="store_true", help="go on with the run in DIR from its last checkpoint"
    )
    return parser


def _train(args: argparse.Namespace) -> int:
    from burnjax.core import InputError
    from burnjax.run.training import train_from_config
    from burnjax.train import DivergenceError

    try:
        summary = train_from_config(args.config, args.overrides, args.out, args.resume)
    except InputError as error:
        return _fail(str(error), _BAD_INPUT)
    except (DivergenceError, OSError) as error:
        return _fail(str(error), _FAILED)
    print(json.dumps(summary, indent=2))
    return 0


def _fail(message: str, status: int) -> int:
    print(f"burnjax: {message}", file=sys.stderr)
    return status
