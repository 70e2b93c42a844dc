"""Runs a Mosaic GPU kernel's compiled PTX on the CPU, and raises a `Fault` where a GPU may not.

    ptx.py         the kernel's text as instructions
    launch.py      the host code: grid, parameters and TMA descriptors
    grid.py        thread blocks one after another, and the turns of their warpgroups
    warpgroup.py   128 lanes, their registers and their branches
    ordering.py    what has happened before what
    memory.py      global and shared memory, with their bounds and races
    instructions/  one function for each family of opcodes
    backend.py     all that as an attention backend

The four warps of a warpgroup run in step, and asynchronous work is done as soon as it is issued.
Neither hides a race: an access must be ordered after the last one by the kernel's own waits,
barriers and fences, whichever ran first here.

It follows a reading of the PTX manual. It does not run ptxas's machine code, look for races among
one warp's lanes, or reproduce the errors of the `.approx` functions and of the tensor cores' sums.
"""
