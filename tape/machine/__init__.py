"""Running a traced program without Python. Nothing here knows an op, a tensor or a derivative.

passes     drop what is unused, and merge a matrix's independent small products
memory     buffers, views of them, and their places in one arena
emitting   where each result goes, so that little is copied
lowering   each primitive as calls of kernels, or else of NumPy
strips     fusing chains of entrywise calls
plan       a program's calls with their addresses
table      calls of kernels as rows of numbers, and the loop that makes them
loop       a plan as the body of a loop over time
motion     moving work out of such a loop
splitting  whether threads can share a batch
routine    a small plan that stops for a product, which many calls can then share
batch      a log of calls of routines, which `executor` runs in one go by their `records`
scheduler  an order in which a matrix's products meet, for a log or a program
"""

from tape.machine.plan import Plan, Regions, Stage

__all__ = ["Plan", "Regions", "Stage"]
