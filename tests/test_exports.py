"""What the package exports is kept for ever, so each name must be there."""

import pytest

import tape


@pytest.mark.parametrize("name", tape.__all__)
def test_an_exported_name_is_the_thing_so_called(name):
    assert getattr(tape, name).__name__.rpartition(".")[2] == name
    assert name in dir(tape)


def test_another_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'tensor'"):
        tape.tensor  # noqa: B018
