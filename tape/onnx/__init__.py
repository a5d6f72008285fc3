"""Writing a forward pass as an ONNX model, which runs without Python.

exporting    `export`: its arguments and the names in the file; `axes` reads `dynamic_axes`
recording    running the function on stand-ins, and the errors of that
conditions   telling a check of dynamic sizes from a branch on them
lowering     a graph whose program has only primitives that ONNX has, if it can
recurrent    a fused recurrent op as one node
nodes        the walk that turns each primitive into nodes, which `building` puts together
loops        a loop over time as one `Scan`
sizes        what stands in a shape for a dynamic axis; `polynomials` is its algebra
"""

from tape.onnx.exporting import export

__all__ = ["export"]
