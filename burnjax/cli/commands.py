"""Running a command. JAX is imported only after the arguments are parsed, so help is instant."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from burnjax._utils.terminal import escaped_for, print_error
from burnjax.cli.parsing import EXPORTS, make_parser

_FAILED, _BAD_INPUT, _SIGNALLED = 1, 2, 128
_SIGPIPE = 13  # Windows has no such signal, and so no name for it.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        if argv is None:  # A program that calls this keeps its own settings.
            from burnjax.cli.process import configure_process

            runs_no_code = args.command in ("generate", "transcribe") and not args.trust_code
            configure_process(runs_no_code or getattr(args, "no_code", False))
        return _run_and_explain(args)
    except KeyboardInterrupt as stop:
        advice = " To go on, give its folder as --out, with --resume." * hasattr(args, "resume")
        status = _SIGNALLED + getattr(stop, "signal", signal.SIGINT)
        return _fail(f"{str(stop) or 'Interrupted.'}{advice}", status)


def _run_and_explain(args: argparse.Namespace) -> int:
    import jax

    from burnjax.core import InputError
    from burnjax.run import memory, plugins
    from burnjax.train import DivergenceError

    try:
        no_code, trust_code = (getattr(args, name, False) for name in ("no_code", "trust_code"))
        with plugins.command_scope(allows_code=not no_code, trust_code=trust_code):
            return _run(args)
    except InputError as error:
        status = _fail(str(error), _BAD_INPUT)
    except BrokenPipeError:  # The reader, such as head, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + _SIGPIPE
    except (DivergenceError, OSError) as error:
        status = _fail(str(error), _FAILED)
    except Exception as error:
        if memory.is_exhausted(error):
            advice = "Choose a smaller model or train.batch_size, or free some memory."
            facts = [f"{str(error).rstrip('.'):.300}.", *getattr(error, "__notes__", ()), advice]
            status = _fail(f"Out of memory: {' '.join(facts)}", _FAILED)
        elif not jax.distributed.is_initialized():
            raise
        else:
            is_from_xla = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
            print_error(
                "".join(traceback.format_exception(error, limit=0 if is_from_xla else None))
            )
            advice = "If another process has died, start all of them again, with --resume."
            status = _fail(f"The run has failed. {advice}", _FAILED)
    if jax.distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for processes that will never come.
    return status


def _run(args: argparse.Namespace) -> int:
    from burnjax._utils.logging import is_first_process
    from burnjax.run.cluster import Cluster
    from burnjax.run.commands import (
        compare,
        convert,
        evaluate,
        export,
        generate,
        info,
        predict,
        sweep,
        tokenize,
        train,
        transcribe,
    )

    _write_utf8()
    match args.command:
        case "train":
            cluster = Cluster(args.coordinator, args.num_processes, args.process_id, args.slurm)
            with _output_to_stderr() if cluster else contextlib.nullcontext():
                summary = train.train_from_config(
                    args.config, args.overrides, args.out, args.resume, cluster
                )
            if is_first_process():
                print(json.dumps(summary, indent=2))
        case "evaluate":
            print(json.dumps(evaluate.evaluate(args.run, args.data, args.overrides), indent=2))
        case "predict":
            keep = [f"data.keep={json.dumps(args.keep, ensure_ascii=False)}"] * bool(args.keep)
            predict.predict(args.run, args.inputs, args.format, _Escaping(), args.overrides + keep)
        case "generate":
            names = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
            names += ["chat", "system", "quantize", "revision", "ignore_generation_config"]
            names += ["prompt", "prompts", "batch_size", "tokens", "seed", "base"]
            generate.generate(args.run, _write_now, **{name: getattr(args, name) for name in names})
        case "transcribe":
            names = ["language", "task", "num_beams", "timestamps", "quantize", "revision"]
            options = {name: getattr(args, name) for name in names}
            for line in transcribe.transcribe(args.run, args.inputs, args.format, **options):
                _print(line)
                sys.stdout.flush()
        case "tokenize":
            tokenize.tokenize(args.inputs, args.out, args.tokenizer, args.column, args.encoding)
        case "sweep":
            runs, failures = sweep.sweep(args.config, args.overrides, args.out, args.resume)
            if runs:
                _print(compare.compare(runs))
            if failures:
                return _fail(f"{failures} of the sweep's trials failed.", _FAILED)
        case "compare":
            _print(compare.compare(args.runs, args.format, args.plot))
        case "inspect":
            _print(convert.inspect(args.file))
        case "convert":
            convert.convert(args.source, args.target, args.precision, args.top_level_key)
        case "export":
            for path in export.export(args.run, args.format or EXPORTS, args.out, args.dtype):
                _print(str(path))
        case "info":
            _print(info.info())
    return 0


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The library that links CPU processes prints to standard output, which is for results."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _write_utf8() -> None:
    """Names from a user's file must come out whole, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


class _Escaping(io.StringIO):
    """Standard output, for text from a user's files."""

    def write(self, text: str) -> int:
        return sys.stdout.write(escaped_for(sys.stdout, text))


def _write_now(text: str) -> None:
    _Escaping().write(text)
    sys.stdout.flush()


def _print(text: str) -> None:
    print(text, file=_Escaping())


def _fail(message: str, status: int) -> int:
    print_error(f"burnjax: {message}")
    return status
