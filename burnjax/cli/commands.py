"""The commands. JAX is imported only after the arguments are parsed, so help is instant."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from burnjax import __version__

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_EXPORTS = ["bpk", "stablehlo"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except KeyboardInterrupt:
        advice = " Give the run's folder as --out, with --resume, to go on."
        return _fail("interrupted." + advice * (args.command == "train"), _INTERRUPTED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="burnjax",
        description="Train models from config files, and exchange them with other frameworks.",
        epilog="The exit status is 0 on success, 2 for a fault in the config or data, "
        "and 1 for a failed run.",
    )
    parser.add_argument("--version", action="version", version=f"burnjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str) -> argparse.ArgumentParser:
        # An abbreviation could stop working when a flag is added.
        return commands.add_parser(name, help=does, description=does, allow_abbrev=False)

    train = command("train", "train a model, write a run folder, and print its summary as JSON")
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

    inspect = command("inspect", "list the tensors in a file of weights")
    inspect.add_argument("file", type=Path, metavar="FILE")

    convert = command("convert", "write a file of weights in another format, keeping its layout")
    convert.add_argument("source", type=Path, metavar="IN")
    convert.add_argument("target", type=Path, metavar="OUT", help="a .safetensors or .bpk file")
    convert.add_argument("--precision", choices=["full", "half", "double"], default="full")
    convert.add_argument("--top-level-key", metavar="KEY", help="take only what is under this key")

    export = command("export", "write a finished run's model for Burn, and as StableHLO")
    export.add_argument("run", type=Path, metavar="DIR", help="the run's folder")
    export.add_argument("--format", choices=_EXPORTS, action="append", help="default: both")
    export.add_argument("--out", type=Path, metavar="DIR", help="default: the run's folder")
    return parser


def _run(args: argparse.Namespace) -> int:
    from burnjax.core import InputError
    from burnjax.run import records
    from burnjax.run.training import train_from_config
    from burnjax.train import DivergenceError

    try:
        match args.command:
            case "train":
                summary = train_from_config(args.config, args.overrides, args.out, args.resume)
                print(json.dumps(summary, indent=2))
            case "inspect":
                print(records.inspect(args.file))
            case "convert":
                records.convert(args.source, args.target, args.precision, args.top_level_key)
            case "export":
                print(*records.export(args.run, args.format or _EXPORTS, args.out), sep="\n")
    except InputError as error:
        return _fail(str(error), _BAD_INPUT)
    except (DivergenceError, OSError) as error:
        return _fail(str(error), _FAILED)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"burnjax: {message}", file=sys.stderr)
    return status
