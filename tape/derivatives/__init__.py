"""Derivatives as functions. Each runs the ops' own closures on traced arrays, and knows no rule.

nested      a graph inside a graph, whose backward pass is itself on a tape
functions   `grad`, `jacobian`, `jvp`, `hessian` and `hvp`
"""
