"""Recording a function as a program, which `compile`, lazy graphs and ONNX export all stand on.

symbolic_graph    a graph that writes ops down, by running them on traced arrays
traced_function   one function's program, forward and backward, and its guard
guard/            all outside a function that its program depends on
refusal           why a function cannot be recorded, and on which line
variants          the recordings of one call, and when to stop making more
executable        running a program, as a whole step or as one entry of a graph
"""
