"""A recording notices a change to the settings that a module holds in another object."""

import argparse
import dataclasses
import types

import pytest

import tape
from tape import Tensor, nn


@dataclasses.dataclass
class Settings:
    leak: float


class Leaky(nn.Module):
    def __init__(self, settings):
        self.w, self.settings = Tensor(2.0), settings

    def forward(self, g):
        return self.w * self.settings.leak


@pytest.mark.parametrize("kind", [Settings, types.SimpleNamespace, argparse.Namespace])
def test_a_changed_setting_records_the_function_again(kind):
    settings = kind(leak=1.0)
    step = tape.compile(Leaky(settings))
    assert step().item() == 2
    settings.leak = 0.5
    assert step().item() == 1
