"""Functions of functions. Each runs the ops' own closures on traced arrays, and knows no rule.

stand_ins     tensors whose values and gradients are traced arrays
nested        a graph inside a graph, whose backward pass is itself on a tape
derivatives   `grad`, `jacobian`, `jvp`, `hessian` and `hvp`
recording     a graph that writes a function down as a program
recorded      such a program, and what its inputs and outputs stand for
compiled      running one, as a whole step or as an entry of a graph
scanning      running one at each step of a sequence
compiling     `compile`, and its cache of those
freshness     noticing that a module has changed since it was recorded
closures      pointing a function at the copies of what it closes over
lazy          the watcher of `Graph(lazy=True)`, which logs each op call
recipes       the remembered program of such a call
pending       the log, and the tensors that wait for it
runs          a log that has run, as an entry of the tape
"""
