"""Language models of characters: what `tape train`, `sample`, `score` and `export` do."""

from tape.charrnn.data.text import Text, read_text
from tape.charrnn.inference.model import Model, load
from tape.charrnn.inference.scoring import Score
from tape.charrnn.settings import Settings
from tape.charrnn.training.run import train

__all__ = ["Model", "Score", "Settings", "Text", "load", "read_text", "train"]
