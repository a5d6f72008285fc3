"""Writing a forward pass as an ONNX model, which runs without Python.

exporting   `export`: its arguments, the names in the file, and its errors
recording   a graph whose program has only primitives that ONNX has, if it can
nodes       the walk that turns each primitive into nodes
"""

from tape.onnx.exporting import export

__all__ = ["export"]
