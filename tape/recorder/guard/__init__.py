"""The guard: Python is skipped only when we have shown that it would do the same again.

builder        following a function line by line as it is recorded, and the `Guard` that this gives
bytecode       what each line names
dependencies   all that can be reached from what is named, and the state of it
purity         the closed list of what needs no watching
"""
