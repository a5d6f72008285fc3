"""Language models of characters: what `tape train`, `sample`, `score` and `export` do."""

from tape.charrnn.model import Model, Score, load
from tape.charrnn.settings import Settings
from tape.charrnn.text import Text, read_text
from tape.charrnn.training import train

__all__ = ["Model", "Score", "Settings", "Text", "load", "read_text", "train"]
