"""Derivatives as functions. Each runs the ops' own closures on traced arrays, and knows no rule.

stand_ins     tensors whose values and gradients are traced arrays
nested        a graph inside a graph, whose backward pass is itself on a tape
derivatives   `grad`, `jacobian`, `jvp`, `hessian` and `hvp`
"""
