import builtins
import errno
import json
import os
import pickle
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy

import tape
from tape import Tensor, nn
from tape.files import atomic_write

posix = pytest.mark.skipif(os.name != "posix", reason="needs permissions and links")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 日本.safetensors"


@pytest.mark.parametrize("read", [tape.load, safetensors.numpy.load_file])
def test_every_layout_and_dtype_comes_back(path, read):
    base = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "plain": base,
        "tied": base,
        "transposed": base.T,
        "strided": base[::-1, :, ::2],
        "broadcast": np.broadcast_to(base[0, 0], (3, 4)),
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 3)),
        'a "name"\n日': np.array([np.nan, np.inf]),
        **{
            code: np.arange(3).astype(code)
            for code in ["f2", "f4", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
        },
    }
    tape.save(path, arrays | {"swapped": base.astype(">f4"), "tensor": Tensor([1]), "number": 7})
    arrays |= {"swapped": base.astype("f4"), "tensor": np.ones(1, "f4"), "number": np.array(7)}
    loaded = read(path)
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_loaded_arrays_are_writable_and_outlive_the_file(path):
    tape.save(path, {"w": np.ones(5000)})
    w = tape.load(path)["w"]
    path.write_bytes(b"")
    w += 1
    assert w.sum() == 10_000


def test_a_module_goes_out_and_in(path):
    source, target = nn.Linear(2, 3, rng=0), nn.Linear(2, 3, rng=1)
    tape.save(str(path), source)
    target.load_state_dict(tape.load(str(path)))
    np.testing.assert_equal(target.state_dict(), source.state_dict())
    assert tape.load_metadata(path) == {}


def test_metadata_comes_back_and_its_order_does_not_change_the_file(path):
    metadata = {"b": "año 🙂\n\0", "a": "", "c": '{"x": 1}'}
    tape.save(path, {}, metadata)
    first = path.read_bytes()
    tape.save(path, {}, dict(reversed(metadata.items())))
    assert path.read_bytes() == first
    assert (tape.load(path), tape.load_metadata(path)) == ({}, metadata)


def test_files_move_both_ways_with_pytorch(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    values = torch.tensor([[1.5, -3e-3, float("inf")], [0.0, 7.0, -2e4]])
    theirs = {"half": values.half(), "brain": values.bfloat16(), "one": values[0, 0].bfloat16()}
    save_file(theirs | {"none": values[:0].bfloat16()}, path, {"format": "pt"})
    ours = tape.load(path)
    assert (ours["half"].dtype, ours["brain"].dtype, ours["none"].shape) == ("f2", "f4", (0, 3))
    tape.save(path, ours)
    for name, tensor in theirs.items():
        assert isinstance(ours[name], np.ndarray)
        assert torch.equal(load_file(path)[name].float(), tensor.float())


def test_tied_numbered_and_bfloat16_weights_move_as_the_docs_say(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_model

    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.ReLU(), torch.nn.Linear(3, 5))
    theirs = torch.nn.ModuleDict({"layers": theirs}).bfloat16()
    ours = nn.Module()
    ours.layers = [nn.Embedding(5, 3), None, nn.Linear(3, 5)]
    for model in (ours, theirs):
        model.layers[2].weight = model.layers[0].weight
    save_model(theirs, str(path))
    ours.load_state_dict(tape.load(path))
    ours.layers[0].weight.data *= 2
    expected = 2 * theirs.layers[0].weight
    tape.save(path, ours)
    theirs.load_state_dict(load_file(path))
    assert torch.equal(theirs.layers[2].weight, expected)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ([np.ones(2)], None, "not list"),
        ({1: 0}, None, "name must be text"),
        ({"__metadata__": 0}, None, "reserved"),
        ({"w": "text"}, None, "'w' holds"),
        ({"w": None}, None, "'w' holds object"),
        ({"w": 1j}, None, "'w' holds complex"),
        ({"w": [Tensor(1), Tensor(2)]}, None, "'w'"),
        ({"w": [[1], [1, 2]]}, None, "'w'"),
        ({"w": np.ma.masked_array([1])}, None, "mask"),
        ({"model": {"w": 0}}, None, "prefix"),
        ({"w": 0}, {"step": 3}, "'step' maps to int"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, tensors, metadata, message):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        tape.save(path, tensors, metadata)
    assert path.read_bytes() == b"old"


def with_header(body=b"", **entry):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry})
    return len(header).to_bytes(8, "little") + header.encode() + body


@pytest.mark.parametrize("read", [tape.load, tape.load_metadata])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"To be, or not to be", "not a safetensors file"),
        (b'{"abcd":{"Rows": 1}}', "not a safetensors file"),
        (pickle.dumps({"w": [1]}), "pickle"),
        (b"PK\x03\x04" + bytes(40), "torch.save"),
        (b"version https://git-lfs", "Git LFS"),
        ((2**25).to_bytes(8, "little") + b"{}", "asks for 33,554,432 bytes"),
        (with_header(bytes(4), shape=[2**38], data_offsets=[0, 2**40]), "truncated or damaged"),
        (with_header(bytes(4), shape=[2]), "damaged"),
        (with_header(bytes(4), dtype="Q7"), "damaged"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(path, read, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        read(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_a_file_cut_anywhere_is_refused(path):
    tape.save(path, {"w": np.ones(3)}, {"a": "b"})
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            tape.load(path)


def test_a_dtype_that_numpy_lacks_is_named(path):
    path.write_bytes(with_header(bytes(4), dtype="F8_E4M3", shape=[4]))
    with pytest.raises(ValueError, match="'w' has the dtype F8_E4M3"):
        tape.load(path)


@pytest.mark.parametrize("use", [tape.load, lambda path: tape.save(path, {})])
def test_a_missing_folder_or_a_folder_is_reported_under_the_given_name(tmp_path, use):
    with pytest.raises(FileNotFoundError, match=r"nowhere.+model'"):
        use(tmp_path / "nowhere" / "model")
    with pytest.raises(IsADirectoryError):
        use(tmp_path)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_the_next_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path, fresh_python):
    others = {".m[1].notes.tmp", ".other.0123456789ab.tmp"}
    for name in others:
        (tmp_path / name).touch()
    fresh_python("import os, tape.files\nwith tape.files.atomic_write('m[1]'): os._exit(0)")
    assert len(os.listdir(tmp_path)) == 3
    tape.save(tmp_path / "m[1]", {})
    assert set(os.listdir(tmp_path)) == {"m[1]", *others}


@posix
def test_saves_at_the_same_time_leave_one_another_alone(path):
    with ThreadPoolExecutor(4) as pool, atomic_write(path) as file:
        list(pool.map(lambda i: tape.save(path, {"w": i}), range(20)))
        file.write(b"last")
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"last", [path.name])


@pytest.mark.parametrize(("refusals", "content"), [(3, b"new"), (100, b"old")])
def test_a_save_waits_a_while_for_a_reader_as_on_windows(path, monkeypatch, refusals, content):
    def busy(source, target):
        if len(pauses) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied", source)
        replace(source, target)

    pauses, replace = [], os.replace
    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(time, "sleep", pauses.append)
    path.write_bytes(b"old")
    outcome = nullcontext() if content == b"new" else pytest.raises(PermissionError, match="modèle")
    with outcome, atomic_write(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), os.listdir(path.parent)) == (content, [path.name])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_file_too_large_for_memory_is_a_memory_error(tmp_path, fresh_python):
    size = 200_000_000
    for name, code, width in (("single", "F32", 4), ("brain", "BF16", 2)):
        header = with_header(dtype=code, shape=[size // width], data_offsets=[0, size])
        (tmp_path / name).write_bytes(header)
        os.truncate(tmp_path / name, len(header) + size)
    script = f"""
        import resource, safetensors, tape.files
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for name, room in ("single", 0.5), ("brain", 1.5), ("single", 1.5):
            resource.setrlimit(resource.RLIMIT_AS, (used + int(room * {size}), -1))
            try:
                print(tape.load(name)["w"].nbytes)
            except MemoryError:
                print("MemoryError")
    """
    assert fresh_python(script).split() == ["MemoryError", "MemoryError", str(size)]


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*modèle"):
        tape.save(path, {"w": 1})
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


@posix
def test_permissions_are_ordinary_at_first_and_then_kept(path):
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    tape.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    tape.save(path, {})
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@posix
def test_a_link_is_followed_and_a_pipe_is_refused(path):
    link, pipe = path.with_name("latest"), path.with_name("pipe")
    link.symlink_to(path)
    tape.save(link, {"w": 1})
    assert link.is_symlink() and tape.load(path) == {"w": 1}
    os.mkfifo(pipe)
    for use in (tape.load, lambda path: tape.save(path, {})):
        with pytest.raises(OSError, match="Not a regular file"):
            use(pipe)


def test_no_changed_byte_gives_other_arrays_or_loses_metadata(path):
    arrays = {"w": np.arange(3, dtype="f4"), "n": np.arange(2), "flag": np.array(True)}
    tape.save(path, arrays, {"a": "b"})
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            loaded = tape.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:  # the checksum's own key was hit
            np.testing.assert_equal(loaded, arrays)
            assert tape.load_metadata(path)["a"] == "b"


def test_changed_metadata_is_noticed_without_reading_the_arrays(path):
    tape.save(path, {"w": 1}, {"step": "100"})
    path.write_bytes(path.read_bytes().replace(b'"100"', b'"700"'))
    with pytest.raises(ValueError, match="damaged: its header does not match its checksum"):
        tape.load_metadata(path)


def test_the_checksum_survives_another_writer_and_is_never_passed_on(path):
    arrays = {"b": np.ones(2, "f4"), "a": np.ones(3, "i4"), "c": np.ones(1)}
    tape.save(path, arrays, {"ñ": "é"})
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata == {"ñ": "é", "tape.checksum": "crc32 0cb4e8eb 73aac9ef"}
    safetensors.numpy.save_file(arrays, path, metadata)
    np.testing.assert_equal(tape.load(path), arrays)
    tape.save(path, {"w": 2}, metadata)
    assert (tape.load(path), tape.load_metadata(path)) == ({"w": 2}, {"ñ": "é"})


def test_on_windows_a_closed_temporary_file_is_not_litter_while_its_save_lasts(path, monkeypatch):
    def remembered(*arguments):
        opened.append(real_open(*arguments))
        return opened[-1]

    def unlink_unless_open(name):
        if any(file.name == name and not file.closed for file in opened):
            raise PermissionError(errno.EACCES, "The file is being used", name)
        unlink(name)

    def replace_after_another_save(source, target):
        monkeypatch.setattr(os, "replace", replace)
        tape.save(path, {"w": 1})
        replace(source, target)

    opened, real_open, unlink, replace = [], builtins.open, os.unlink, os.replace
    path.with_name(f".{path.name}.0123456789ab.tmp").touch()
    monkeypatch.setattr(tape.files.atomic, "_WINDOWS", True)
    monkeypatch.setattr(tape.files.atomic, "open", remembered, raising=False)
    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    monkeypatch.setattr(os, "replace", replace_after_another_save)
    tape.save(path, {"w": 2})
    assert (tape.load(path), os.listdir(path.parent)) == ({"w": 2}, [path.name])
