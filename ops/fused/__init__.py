"""Ops whose forward and backward are both kernels, written by hand for speed.

A kernel has no derivative of its own. So each of these ops also has a *twin*, composed from other
ops, which gives it higher derivatives and an ONNX form, and against which it is tested.
"""
