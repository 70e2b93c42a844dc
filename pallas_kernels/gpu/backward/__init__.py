"""The backward pass of attention over packed sequences, as two kernels with no atomics.

A thread block holds a tile of two arrays, and streams blocks of two others past it:

    kernel   holds     streams                        accumulates
    dq       Q, dO     K, V                           dQ
    dkv      K, V      Q, dO of each head in turn     dK, dV

Every gradient is summed by one warpgroup in a fixed order, so the results are deterministic. The
price is that both kernels compute the scores and dP: seven matmuls, where atomics would need five.
"""
