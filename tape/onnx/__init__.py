"""Writing a forward pass as an ONNX model, which runs without Python.

exporting   `export`: its arguments, the names in the file, and its errors
lowering    a graph whose program has only primitives that ONNX has, if it can
recurrent   a fused recurrent op as one node
nodes       the walk that turns each primitive into nodes
"""

from tape.onnx.exporting import export

__all__ = ["export"]
