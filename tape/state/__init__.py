"""Python's own state: what an object refers to, whether that has changed, and putting it back.

references   the parts of a function, a method or a container
members      the tensors and modules in a module
places       the kinds of place in memory that can change
snapshot     some such places, and what each held
rebinding    pointing functions and modules at the copies of what they refer to
wrappers     what a transform makes of a function, which a module can hold
"""
