"""A web page that runs the model."""

from typing import Any


def html(model: Any) -> str:
    raise ValueError("this tape cannot write a web page")
