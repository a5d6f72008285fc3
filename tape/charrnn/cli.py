"""The `tape` command: a thin layer over `tape.charrnn`, whose keywords are its flags."""

import argparse
import contextlib
import json
import os
import re
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, AnyStr, NoReturn

import tape
from tape import parallel
from tape.charrnn.data import reading, tables
from tape.charrnn.data.text import Text, quoted, read_text
from tape.charrnn.inference.model import USUAL_LENGTH, Model, load
from tape.charrnn.options import Option, flag, options_of
from tape.charrnn.settings import SETTINGS
from tape.charrnn.training.outputs import piping
from tape.charrnn.training.reporting import printable
from tape.charrnn.training.run import earlier_text, train
from tape.charrnn.training.trainer import Alone

_MISTAKES = (OSError, ValueError, MemoryError, FloatingPointError, ImportError)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_FLUSH_EVERY = 0.05  # seconds; a write for each character would cost more than drawing it
_INTERRUPTED = 130
_ITEMS = 20  # that a list model writes unless told otherwise

_TRAINING = options_of(train)
_SAMPLING, _SCORING = options_of(Model.streams), options_of(Model.score)
_INSPECTING = options_of(Model.inspect)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:  # it was closed, as by `>&-`
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
    except BrokenPipeError:  # the reader has had enough; Python must not flush to it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _MISTAKES as error:
        _show_error(error)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parse(argv: Sequence[str]) -> Namespace:
    top = _Parser(prog="tape", description="Train a recurrent net on text, and let it write more.")
    top.add_argument("--version", action="version", version=f"tape {tape.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[Namespace], None], purpose: str) -> _Parser:
        parser = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        parser.set_defaults(run=run)
        if name != "train":
            parser.add_argument("model", metavar="MODEL", help="a file from `tape train`")
        if name in ("train", "sample", "score", "inspect"):
            parser.add_argument("--encoding", metavar="NAME", help="of files that are not UTF-8")
        return parser

    sources, threads = "files, folders, or - for standard input", {"threads": SETTINGS["threads"]}
    new = command("train", _train, "train a model on text")
    new.usage = "%(prog)s [TEXT ...] --out MODEL [options]"
    or_none = f"{sources} (default: Python's language reference)"
    new.add_argument("text", nargs="*", metavar="TEXT", help=or_none)
    new.add_argument("--out", required=True, metavar="MODEL", help="the model file to write")
    new.add_argument("--bytes", action="store_true", help="learn raw bytes, not characters")
    _add_flags(new, _TRAINING)
    settings = new.add_argument_group("settings", "Those left out are chosen to suit the text.")
    _add_flags(settings, SETTINGS)

    new = command("sample", _sample, "write text with a model")
    prime = new.add_mutually_exclusive_group()
    prime.add_argument("--prime", default="", metavar="TEXT", help="the text to begin with")
    prime.add_argument("--prime-file", metavar="FILE", help="or: a file that holds it, or -")
    _add_flags(new, _SAMPLING | threads)

    new = command("score", _score, "measure how well a model predicts a text")
    new.add_argument("text", nargs="+", metavar="TEXT", help=sources)
    new.add_argument("--json", action="store_true", help="print JSON")
    _add_flags(new, _SCORING | threads)

    new = command("inspect", _inspect, "write a web page that shows what a model does on a text")
    new.add_argument("text", nargs="+", metavar="TEXT", help=sources)
    new.add_argument("--out", required=True, metavar="PAGE.html", help="the page to write")
    _add_flags(new, _INSPECTING | threads)

    new = command("info", _info, "describe a model file")
    new.add_argument("--json", action="store_true", help="print one JSON object")

    new = command("export", _export, "write a model in a form to share")
    forms = ".safetensors for the best weights alone, .onnx for the network, .html for a web page"
    new.add_argument("out", metavar="OUT", help=f"the file to write: {forms}")
    new.add_argument("--force", action="store_true", help="overwrite OUT if it exists")

    if argv and argv[0] in commands.choices:  # argparse lets options stand between files only here
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return top.parse_args(argv)


def _add_flags(parser: "argparse._ActionsContainer", options: Mapping[str, Option]) -> None:
    for name, option in options.items():
        kind = option.types[0]
        if kind is bool:
            parser.add_argument(flag(name), action="store_true", help=option.help)
        elif option.repeats:
            parser.add_argument(
                flag(name), action="append", metavar=option.metavar, help=option.help
            )
        elif option.choices:
            meaning = f"{option.help}: {', '.join(option.choices)}"
            parser.add_argument(flag(name), type=str.lower, metavar="NAME", help=meaning)
        else:
            read, metavar = {int: (int, "N"), float: (float, "X")}.get(kind, (str, option.metavar))
            parser.add_argument(flag(name), type=read, metavar=metavar, help=option.help)


def _given(args: Namespace, options: Mapping[str, Option]) -> dict[str, Any]:
    """The keywords for those of the options that were given as flags. Each is checked."""
    values = {name: one for name, one in vars(args).items() if name in options and one is not None}
    return {name: options[name].check(name, one) for name, one in values.items()}


def _train(args: Namespace) -> None:
    if not parallel.launched():
        _train_as_rank(args, None)
        return
    stopped = None
    with parallel.Group() as group:  # an error that leaves this block ends every rank
        try:
            _train_as_rank(args, group)
        except (KeyboardInterrupt, SystemExit) as request:  # the ranks have agreed to stop
            stopped = request
        except _MISTAKES as error:
            if group.rank:
                time.sleep(2)  # if rank 0 has the same error, it says so and ends the job first
            _show_error(error)
            raise SystemExit(1) from None
    if stopped is not None:
        raise stopped


def _train_as_rank(args: Namespace, group: parallel.Group | None) -> None:
    keywords, ranks = _given(args, _TRAINING | SETTINGS), group or Alone()
    if group and "-" in args.text:
        raise ValueError("standard input reaches only one rank; name a file")
    raw, encoding, include = args.bytes, args.encoding, keywords.pop("include", None)
    if earlier := earlier_text(args.out, args.resume, args.init_from, ranks):
        raw = raw or earlier.bytes
        encoding = encoding or (earlier.encoding if args.resume else None)
        if args.resume and any(map(os.path.isdir, args.text)):
            include = include or earlier.include
    outputs = filter(None, (args.out, args.log, args.plot, args.init_from))
    text = read_text(*args.text, encoding=encoding, raw=raw, exclude=outputs, include=include)
    model = train(text, args.out, group=group, **keywords)
    if ranks.rank == 0 and not args.quiet:
        with piping():
            print(file=sys.stderr)
        count = 10 if model.lines else 1
        for sample in model.sample("", USUAL_LENGTH, seed=model.settings.seed, count=count):
            shown = sample.decode(errors="replace") if model.raw else sample
            _write([_on_one_line(shown) if model.lines else shown], end_line=True)


def _sample(args: Namespace) -> None:
    model, keywords = _load(args), _given(args, _SAMPLING)
    prime: Text | str | bytes = _typed(args.prime, "--prime", model.raw)
    if args.prime_file is not None:
        pieces = reading.read_pieces(args.prime_file, args.encoding, model.raw)
        prime = Text(pieces, reading.name_of(args.prime_file), model.raw)
    if args.stop:
        stop = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], args.stop)
        keywords["stop"] = _typed(stop, "--stop", model.raw)
    if args.label:
        keywords["label"] = "".join(reading.clean([str(_typed(args.label, "--label", False))]))
    if args.unlike:
        keywords["unlike"] = read_text(args.unlike, encoding=args.encoding, raw=model.raw)
    keywords.setdefault("length", None if model.lines else USUAL_LENGTH)
    count = keywords.setdefault("count", _ITEMS if model.lines and args.beam is None else 1)
    for index, characters in enumerate(model.streams(prime, **keywords)):
        if model.lines:
            characters = map(_on_one_line, characters)
        elif index and args.stop is None:
            _write(["\n"])
        _write(characters, end_line=model.lines or count > 1 or sys.stdout.isatty())


def _score(args: Namespace) -> None:
    model, keywords = _load(args), _given(args, _SCORING)
    chosen = {"exclude": [args.model], "include": keywords.pop("include", None)}
    text = read_text(*args.text, encoding=args.encoding, raw=model.raw, **chosen)
    result: Any = model.score(text, **keywords)
    if not args.each:
        _print_table(asdict(result), args.json)
        return
    for one in result if model.raw else ():
        one["text"] = one["text"].decode(errors="backslashreplace")
    if args.json:
        _write(json.dumps(one) + "\n" for one in result)
    else:
        result.sort(key=lambda one: one["loss"])
        _write(f"{one['loss']:.4f}\t{_on_one_line(one['text'])}\n" for one in result)


def _inspect(args: Namespace) -> None:
    model, keywords = _load(args), _given(args, _INSPECTING)
    if args.label:
        keywords["label"] = "".join(reading.clean([str(_typed(args.label, "--label", False))]))
    chosen = {"exclude": [args.model], "include": keywords.pop("include", None)}
    text = read_text(*args.text, encoding=args.encoding, raw=model.raw, **chosen)
    model.inspect(text, args.out, **keywords)


def _info(args: Namespace) -> None:
    model = load(args.model)
    info = model.info()
    if not args.json:
        info["vocabulary"] = quoted(model.vocabulary, model.raw, most=200)
        info["labels"] = tables.listed(model.labels) or None
    _print_table(info, args.json)


def _export(args: Namespace) -> None:
    load(args.model).export(args.out, force=args.force)


def _load(args: Namespace) -> Model:
    if args.threads is not None:
        tape.set_num_threads(SETTINGS["threads"].check("threads", args.threads))
    return load(args.model)


def _typed(argument: str, option: str, raw: bool) -> str | bytes:
    """An argument as it was typed, even in a locale that could not decode it."""
    typed = argument.encode(errors="surrogateescape")
    try:
        return typed if raw else typed.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{option} is not UTF-8 text") from None


def _on_one_line(item: AnyStr) -> AnyStr:
    return item.replace("\n", r"\n") if isinstance(item, str) else item


@piping()
def _write(pieces: Iterable[str | bytes], end_line: bool = False) -> None:
    """Stream to standard output, in UTF-8 whatever the locale."""
    out, flushed, data = sys.stdout.buffer, 0.0, b""
    for piece in pieces:
        data = piece.encode() if isinstance(piece, str) else piece
        out.write(data)
        if (now := time.monotonic()) - flushed > _FLUSH_EVERY:
            out.flush()
            flushed = now
    if end_line and not data.endswith(b"\n"):
        out.write(b"\n")
    out.flush()


def _print_table(table: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        _write([json.dumps(table), "\n"])
        return
    for name, value in table.items():
        shown = f"{value:.5g}" if isinstance(value, float) else "none" if value is None else value
        _write([f"{name:<16} {shown}\n"])


def _show_warning(message: object, *_: object, **__: object) -> None:
    with contextlib.suppress(OSError):  # a reader that has gone is no reason to lose the run
        print(f"tape: {message}", file=sys.stderr)


def _show_error(error: BaseException) -> None:
    message = str(error) or "out of memory"
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    print(f"tape: error: {printable(message)}", file=sys.stderr)
