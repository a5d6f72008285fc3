"""`Graph(lazy=True)`: an op call is logged, and the log runs when one of its values is needed.

watcher     logging each call, with as little Python as can be
recipes     the remembered program of a call
cache       finding the recipe for a call
pending     the results that wait
pool        blank results, which are used again
log         the calls that wait, and the tensors that they read
plans       a whole log's plan, once it has come often enough
execution   a log that has run, as an entry of the tape
"""
