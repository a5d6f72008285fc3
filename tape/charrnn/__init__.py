"""Language models of characters: what `tape train`, `sample`, `score` and `export` do.

cli         the command, whose flags come from `options`
settings    the settings of a run, and their defaults
data/       from files to batches
network     the layers
training/   a run; `soap` reads its optimizer's state from older files
inference/  writing and scoring text
checkpoint  the model file
page/       a model as one web page
inspection/ a web page about what a model does on a text
"""

from tape.charrnn.data.text import Text, read_text
from tape.charrnn.inference.model import Model, load
from tape.charrnn.inference.scoring import Score
from tape.charrnn.settings import Settings
from tape.charrnn.training.run import train

__all__ = ["Model", "Score", "Settings", "Text", "load", "read_text", "train"]
