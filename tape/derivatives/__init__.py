"""Transforms of functions. Each runs the ops' own closures, and knows no rule of any op.

functions     `grad`, `vjp`, `jvp`, `jacobian`, `hessian` and `hvp`
mapping       `vmap`
checkpoints   `checkpoint`
pullbacks     what `vjp` returns
linear        the products with a Jacobian, from either side
on_arrays     the graph that a transform makes when it is given none
nested        a graph inside a graph: an `inner` one for derivatives, or a `batched` one
"""
