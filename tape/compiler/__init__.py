"""`tape.compile`, which runs a function's recording where its guard holds, and else its Python.

function    `compile`, and the callable that finds or makes the plan for each call
signature   what a plan depends on in the arguments of a call
scanning    running a recorded cell at each step of a sequence
"""
