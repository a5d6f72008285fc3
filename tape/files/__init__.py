"""Arrays to and from safetensors files. A save is atomic, and a load runs no code.

`arrays` reads and writes the format, and `atomic` replaces a file whole or not at all.
"""

from tape.files.arrays import load, load_metadata, save
from tape.files.atomic import FilePath, atomic_write

__all__ = ["FilePath", "atomic_write", "load", "load_metadata", "save"]
