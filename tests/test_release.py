"""Programs written against the release still run, and the files that it saved still open.

`release/record.py` recorded the files beside it. Names may be added, and may move as long as the
old path still leads to them.
"""

import inspect
import json
import pkgutil
import re
import shutil

import numpy as np
import pytest

import tape
from tape import charrnn
from tests.release import record
from tests.release.record import HERE

RELEASED = json.loads((HERE / "names.json").read_text())
COMMANDS = {name: RELEASED.pop(name) for name in list(RELEASED) if name.endswith("--help")}


def split(words):
    """The names that go by position, and each name's default: "" if it must be given."""
    named = dict(word.partition("=")[::2] for word in words if not word.startswith("*"))
    first_star = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    return list(named)[:first_star], named


def breaks(old, new):
    """How a call that fitted the parameters `old` could fail with `new`, or mean something else.

    A default may become None, which says that it is now worked out in the call.
    """
    (old_order, old_named), (new_order, new_named) = split(old), split(new)
    if new_order[: len(old_order)] != old_order:
        yield f"takes {new_order} by position, and took {old_order}"
    for stars in (r"\*\w", r"\*\*"):
        if any(re.match(stars, w) for w in old) and not any(re.match(stars, w) for w in new):
            yield "no longer takes any number of arguments"
    if any(re.match(r"\*\w", word) for word in old) and len(new_order) > len(old_order):
        yield "has a new parameter before its *arguments"
    for name, default in old_named.items():
        if name not in new_named:
            yield f"has lost {name}"
        elif default and new_named[name] not in (default, "None"):
            yield f"has changed the default of {name} from {default}"
    yield from (f"now needs {n}" for n in new_named if not new_named[n] and n not in old_named)


def test_each_released_name_is_there_and_takes_the_same_calls():
    faults = []
    for name, old in RELEASED.items():
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            faults.append(f"{name} is gone")
            continue
        if old is not None:
            faults += [f"{name} {fault}" for fault in breaks(old, record.parameters(name))]
    assert faults == []


@pytest.mark.parametrize("module", record.MODULES.split())
def test_a_star_import_still_brings_each_released_name(module):
    exported = {record.last(name) for name in RELEASED if name.rpartition(".")[0] == module}
    assert exported <= set(pkgutil.resolve_name(module).__all__)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags_and_choices(command):
    words = re.findall(r"[\w-]+", record.help_of(command.removesuffix("--help")))
    assert set(COMMANDS[command]) <= set(words)


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=None, c=2, d=3, *more, e=4, **options: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_growth_is_told_from_a_break(new, fits):
    words = record.spelled(inspect.signature(new).parameters.values())
    assert fits == (list(breaks(["a", "b=1", "*", "c=2"], words)) == [])


def under(prefix, arrays):
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def assert_close(actual, expected, name=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_saved_arrays_and_metadata_come_back_whole():
    path = HERE / "arrays.safetensors"
    loaded, expected = tape.load(path), record.arrays()
    assert loaded.keys() == expected.keys() and tape.load_metadata(path) == record.METADATA
    for name, array in expected.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_each_layer_computes_the_same_from_its_saved_weights():
    saved = tape.load(HERE / "layers.safetensors")
    for name, layer in record.layers().items():
        layer.load_state_dict(under(f"{name}/", saved))
        assert_close(record.output(layer), saved[name], name)


def test_each_optimizer_and_schedule_goes_on_from_its_saved_state():
    saved = tape.load(HERE / "runs.safetensors")
    for name, parts in record.runs(lr=7.0):
        for role, part in parts.items():
            part.load_state_dict(under(f"{name}/{role}/", saved))
        assert_close(record.advance(**parts), saved[name], name)


def test_a_stopped_run_ends_as_it_would_have(tmp_path):
    path = shutil.copy(HERE / "stopped.safetensors", tmp_path)
    assert charrnn.load(path).info()["step"] == 20
    history = charrnn.train(record.TEXT, path, resume=True, quiet=True).history
    expected = json.loads((HERE / "history.json").read_text())
    assert history == [pytest.approx(entry, rel=1e-3) for entry in expected]
