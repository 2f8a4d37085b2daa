"""The commands and their flags."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from burnjax import __version__
from burnjax._utils.terminal import escaped_for

EXPORTS = ["bpk", "stablehlo"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped_for(sys.stderr, message))  # It may quote a file's name.


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="burnjax",
        description="Train models from config files, use them, and exchange them with other "
        "frameworks.",
        epilog="The exit status is 0 on success, 2 for a fault in the config or data, "
        "and 1 for a failed run.",
    )
    parser.add_argument("--version", action="version", version=f"burnjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, does) in _COMMANDS.items():
        # An abbreviation could stop working when a flag is added.
        add_flags(commands.add_parser(name, help=does, description=does, allow_abbrev=False))
    return parser


def _overrides(command: argparse.ArgumentParser, example: str) -> None:
    command.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help=f"override a key of the config, as in {example}; may be repeated",
    )


def _config_and_folder(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    _overrides(command, "train.epochs=4")
    command.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the {what}'s folder (default: new, under runs/)"
    )
    command.add_argument("--resume", action="store_true", help=f"go on with the {what} in DIR")


def _trained_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="DIR", help="the run's folder")
    _trust_code(command)


def _trust_code(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust-code", action="store_true", help="run the Python code that the run's config names"
    )
    _no_code(command)


def _no_code(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--no-code", action="store_true", help="refuse any code that the config or --set names"
    )


def _train(command: argparse.ArgumentParser) -> None:
    _config_and_folder(command, "run")
    _no_code(command)
    cluster = command.add_argument_group("several processes")
    cluster.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    cluster.add_argument("--num-processes", type=int, metavar="N", help="how many there are")
    cluster.add_argument("--process-id", type=int, metavar="I", help="this one's number, from 0")
    cluster.add_argument("--slurm", action="store_true", help="take those three from SLURM")


def _evaluate(command: argparse.ArgumentParser) -> None:
    _trained_run(command)
    command.add_argument(
        "--data", type=Path, metavar="PATH", help="labelled data (default: the held-out rows)"
    )
    _overrides(command, "data.decimal=,")


def _predict(command: argparse.ArgumentParser) -> None:
    _trained_run(command)
    command.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="a file or folder")
    command.add_argument("--format", choices=["csv", "jsonl"], default="csv")
    command.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="print this column too"
    )
    _overrides(command, "data.decimal=,")


def _generate(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "run",
        type=Path,
        metavar="DIR",
        help="a run's folder, or the folder or name of a pretrained model or a PEFT adapter",
    )
    _trust_code(command)
    prompts = command.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompt",
        default="",
        metavar="TEXT",
        help="default: a new line, or with --chat a conversation",
    )
    prompts.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="answer each line of a .txt file, or each row of a table, and print JSON Lines",
    )
    command.add_argument("--batch-size", type=int, metavar="N", help="for --prompts (default: 16)")
    command.add_argument(
        "--tokens", type=int, metavar="N", help="default: the generation config's, or 200"
    )
    command.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="0 takes the likeliest token (default: the generation config's, or 1)",
    )
    command.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest")
    command.add_argument(
        "--top-p", type=float, metavar="P", help="nucleus sampling: draw from the top P"
    )
    command.add_argument(
        "--min-p", type=float, metavar="P", help="draw from those P times as likely as the top one"
    )
    command.add_argument(
        "--repetition-penalty",
        type=float,
        metavar="R",
        help="above 1, makes tokens so far less likely",
    )
    command.add_argument(
        "--ignore-generation-config",
        action="store_true",
        help="take only the stop tokens from it, and decode greedily by default",
    )
    command.add_argument("--revision", help="a branch, tag or commit of a model on the Hub")
    command.add_argument(
        "--base", metavar="MODEL", help="an adapter's base model (default: the one that it names)"
    )
    command.add_argument("--seed", type=int, default=0)
    command.add_argument(
        "--chat", action="store_true", help="answer, through the model's chat template"
    )
    command.add_argument("--system", metavar="TEXT", help="the system message, for --chat")
    command.add_argument(
        "--quantize", type=int, choices=[8, 4], help="keep the weights in so many bits"
    )


def _transcribe(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "run", type=Path, metavar="MODEL", help="a Whisper's folder or name, or a run's folder"
    )
    command.add_argument("inputs", type=Path, nargs="+", metavar="FILE", help="audio, or a folder")
    _trust_code(command)
    command.add_argument("--language", help="a code such as en, or a name (default: detected)")
    command.add_argument(
        "--task", choices=["transcribe", "translate"], help="the second is into English"
    )
    command.add_argument("--num-beams", type=int, metavar="N", help="the width of a beam search")
    command.add_argument("--timestamps", action="store_true", help="give each segment's times")
    command.add_argument("--format", choices=["text", "jsonl", "srt"], default="text")
    command.add_argument("--revision", help="a branch, tag or commit of a model on the Hub")
    command.add_argument(
        "--quantize", type=int, choices=[8, 4], help="keep the weights in so many bits"
    )


def _tokenize(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="a text, a table of texts, or a folder",
    )
    command.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .bin file")
    command.add_argument(
        "--tokenizer",
        required=True,
        metavar="NAME",
        help="byte, a tokenizer.json, or a model's folder or name on the Hub",
    )
    command.add_argument("--column", default="text", help="a table's texts (default: text)")
    command.add_argument("--encoding", help="that of the files that are not Unicode")


def _sweep(command: argparse.ArgumentParser) -> None:
    _config_and_folder(command, "sweep")
    for flag, key, metavar, does in (
        ("--vary", "sweep.vary.", "KEY=A,B", "the values to try for a key; may be repeated"),
        ("--seeds", "sweep.seeds=", "N", "the runs of each variant"),
        ("--trials", "sweep.trials=", "N", "draw N variants at random, in place of the grid"),
    ):
        command.add_argument(
            flag, action="append", type=key.__add__, dest="overrides", metavar=metavar, help=does
        )


def _compare(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "runs", type=Path, nargs="+", metavar="DIR", help="a run, or a folder of runs"
    )
    command.add_argument("--format", choices=["table", "csv", "json"], default="table")
    command.add_argument(
        "--plot", type=Path, metavar="PNG", help="default: compare.png, beside the runs"
    )


def _inspect(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=Path, metavar="FILE")


def _convert(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", type=Path, metavar="IN")
    command.add_argument("target", type=Path, metavar="OUT", help="a .safetensors or .bpk file")
    command.add_argument("--precision", choices=["full", "half", "double"], default="full")
    command.add_argument("--top-level-key", metavar="KEY", help="take only what is under this key")


def _export(command: argparse.ArgumentParser) -> None:
    _trained_run(command)
    command.add_argument(
        "--format",
        choices=[*EXPORTS, "onnx", "hub", "peft", "gguf"],
        action="append",
        help="default: bpk and stablehlo",
    )
    command.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="default: the run's folder, or for hub and peft a subfolder of that name",
    )
    command.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16", "q8_0", "q4_0"],
        help="that of the matrices, for gguf (default: float32)",
    )


_COMMANDS = {
    "train": (_train, "train a model, write a run folder, and print its summary as JSON"),
    "evaluate": (_evaluate, "score a finished run, and print the metrics as JSON"),
    "predict": (_predict, "print a finished run's predictions for tables, images or arrays"),
    "generate": (
        _generate,
        "continue a text, or chat, with a finished run's language model or a pretrained one",
    ),
    "transcribe": (_transcribe, "write down what is said in audio files, with Whisper"),
    "tokenize": (_tokenize, "turn texts into a file of tokens, for pretraining"),
    "sweep": (_sweep, "train variants of a config, and compare them"),
    "compare": (_compare, "print how runs and their results differ, and overlay their curves"),
    "inspect": (_inspect, "list the tensors in a file of weights"),
    "convert": (_convert, "write a file of weights in another format, keeping its layout"),
    "export": (
        _export,
        "write a run's model for Burn, transformers, PEFT or llama.cpp, or as StableHLO or ONNX",
    ),
    "info": (lambda command: None, "print the versions, the devices and the CPU kernels in use"),
}
