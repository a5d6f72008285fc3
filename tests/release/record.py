"""Records what a release offers and what it saves. `tests/test_release.py` holds later code to it.

The files beside this one come from cc36a29, and are never recorded again from newer code:

    PYTHONPATH=<a checkout of the release> python tests/release/record.py
"""

import contextlib
import inspect
import io
import json
import operator
import pkgutil
import re
import signal
from pathlib import Path
from unittest import mock

import numpy as np

import tape
from tape import Graph, charrnn, nn, optim
from tape.charrnn import cli

HERE = Path(__file__).parent
TEXT = "tic tac toe\n" * 20
METADATA = {"trained on": "años.txt", "empty": ""}

MODULES = """tape tape.charrnn tape.checking tape.files tape.gortex tape.losses tape.memory tape.nn
    tape.nn.init tape.ops tape.optim tape.parallel tape.profiling tape.sparse tape.viewing"""
IN_THE_DOCS = """tape.core.Operand tape.core.Tape tape.core.Tensor tape.kernels.Array
    tape.kernels.jit.kernel tape.kernels.vector.lanes
    tape.kernels.vector.load tape.kernels.vector.store tape.losses.batch.prepare
    tape.losses.batch.Batch.reduce tape.losses.batch.Batch.require"""
PROTOCOLS = re.compile(r"__(call|enter|exit|iter|len|bool|float|int|array)__")


def has_own_signature(name):
    """Whether its parameters are ours to keep. Those of an intrinsic are Numba's."""
    thing = pkgutil.resolve_name(name)
    is_ours = callable(thing) and getattr(thing, "__module__", "").startswith("tape")
    return is_ours and not name.endswith(("__", "Error")) and ".vector." not in name


def parameters(name):
    """A callable's parameters as Python spells them, but for `self` and annotations."""
    thing, owner = pkgutil.resolve_name(name), pkgutil.resolve_name(name.rpartition(".")[0])
    found = list(inspect.signature(thing).parameters.values())
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, last(name))):
        found = found[1:]
    return spelled(found)


def spelled(found):
    words = []
    for one in found:
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(str(one.replace(annotation=one.empty)))
    return words


def last(name):
    return name.rpartition(".")[2]


def members(kind):
    """The public attributes and the operators that a class gets from this package."""
    for base in kind.__mro__:
        if base.__module__.startswith("tape"):
            for name in vars(base):
                is_operator = name.replace("__r", "__", 1).strip("_") in operator.__all__
                if not name.startswith("_") or is_operator or PROTOCOLS.match(name):
                    yield name


def public_names():
    names, classes = [], set()
    for module in MODULES.split():
        for name in pkgutil.resolve_name(module).__all__:
            names.append(path := f"{module}.{name}")
            if inspect.isclass(kind := pkgutil.resolve_name(path)) and kind not in classes:
                classes.add(kind)
                names += [f"{path}.{member}" for member in members(kind)]
    return sorted({*names, *IN_THE_DOCS.split()})


def help_of(command):
    """The help of "tape" or "tape train", with words that were broken at a hyphen joined again."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        cli.main([*command.split()[1:], "--help"])
    return re.sub(r"(?<=\w-)\n\s+", "", out.getvalue())


def arrays():
    kinds = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
    each = {np.dtype(kind).name: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
    return each | {"scalar": np.array(0.5), "empty": np.zeros((0, 2), np.float32)}


def layers():
    """One layer of each kind, by name."""
    sizes = {"LayerNorm": [2], "ElementwiseMultiplication": [2], "Conv1d": [2, 2, 2]}
    names = """Linear Embedding LayerNorm ElementwiseMultiplication Conv1d RNN GRU LSTM RNNCell
        GRUCell LSTMCell MultiplicativeLSTMCell NestedLSTMCell DeltaRNNCell IndRNNCell"""
    made = {name: getattr(nn, name)(*sizes.get(name, [2, 2])) for name in names.split()}
    return {name: nn.Recurrent(one) if "Cell" in name else one for name, one in made.items()}


def output(layer):
    x = [1, 0] if isinstance(layer, nn.Embedding) else np.sin(np.arange(6.0)).reshape(3, 1, 2)
    y = layer(Graph(), x)
    return (y[0] if isinstance(y, tuple) else y).data


def runs(**changed):
    """Each optimizer and each schedule, as the parts of a small run, by the optimizer's name."""
    methods = [
        "SGD",
        "Adagrad",
        "RMSprop",
        "Adadelta",
        "Adam",
        "AdamW",
        "Powerball",
        "PowerSign",
        "AddSign",
    ]
    more = {"SGD": {"momentum": 0.9}, "RMSprop": {"centered": True}, "Adam": {"amsgrad": True}}
    schedules = ["WarmupSchedule", "LinearSchedule", "CosineSchedule", "StepSchedule"]
    for i, name in enumerate(methods):
        model = nn.Linear(2, 1, rng=0)
        optimizer = getattr(optim, name)(model, **(changed or {"lr": 0.1} | more.get(name, {})))
        schedule = getattr(optim, schedules[i % 4])(optimizer, 1 if changed else 5)
        yield name, {"model": model, "optimizer": optimizer, "schedule": schedule}


def advance(model, optimizer, schedule):
    """Take two steps, and return all the weights."""
    for _ in range(2):
        g = Graph()
        g.backward(g.sum(g.concat([g.reshape(g.exp(w), -1) for w in model.parameters()])))
        optimizer.step()
        schedule.step()
    return np.concatenate([w.data.ravel() for w in model.parameters()])


def record_names():
    table = {name: parameters(name) if has_own_signature(name) else None for name in public_names()}
    for command in ("tape", "tape train", "tape sample", "tape score", "tape info"):
        table[command + " --help"] = sorted(set(re.findall(r"--\w[\w-]*", help_of(command))))
    table["tape train --help"] += [*charrnn.settings.CELLS, *charrnn.settings.OPTIMIZERS]
    lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in table.items()]
    (HERE / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_files():
    tape.save(HERE / "arrays.safetensors", arrays(), METADATA)

    saved = {}
    for name, layer in layers().items():
        for weight in layer.parameters():
            nn.init.normal(weight, rng=len(saved) + weight.data.size)
        saved |= {f"{name}/{key}": array for key, array in layer.state_dict().items()}
        saved[name] = output(layer)
    tape.save(HERE / "layers.safetensors", saved)

    saved = {}
    for name, parts in runs():
        advance(**parts)
        for role, part in parts.items():
            saved |= {f"{name}/{role}/{key}": array for key, array in part.state_dict().items()}
        saved[name] = advance(**parts)
    tape.save(HERE / "runs.safetensors", saved)


def record_stopped_run():
    """A model file from Ctrl-C at step 20 of 40, and the losses of the run that was not stopped."""
    options = {"cell": "gru", "hidden": 4, "steps": 40, "threads": 1, "quiet": True}
    (HERE / "history.json").write_text(json.dumps(charrnn.train(TEXT, **options).history) + "\n")
    step = charrnn.trainer.Trainer.step

    def interrupted(trainer, request):
        if trainer.progress.step == 19:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, request)

    patch = mock.patch.object(charrnn.trainer.Trainer, "step", interrupted)
    with patch, contextlib.suppress(KeyboardInterrupt):
        charrnn.train(TEXT, HERE / "stopped.safetensors", force=True, **options)


if __name__ == "__main__":
    record_names()
    record_files()
    record_stopped_run()
