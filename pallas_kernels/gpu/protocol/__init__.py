"""Every asynchronous operation of the GPU kernels, with the waits and fences that order them.

None is issued outside this package. The interpreter and the compiler both miss a lost wgmma wait,
cp.async wait or `commit_smem`; the tests' PTX emulator reports them. The comments here cite these
rules, which are Mosaic GPU's:

1. Every completion of a barrier is awaited, by every warpgroup that ever waits on that barrier,
   before the barrier can complete again. None is left unawaited at the end.
2. A buffer is overwritten only after its readers have finished. Each method of `MatmulOps` returns
   only once its wgmmas have. A load from tensor memory has finished after `wait_load_tmem`.
3. `commit_smem` stands between ordinary accesses to a buffer and those that follow by TMA, wgmma or
   tcgen05.
4. Copies to and from a swizzled buffer start on multiples of `ROW_TILE` rows, and on multiples of
   the swizzle's width in columns.
5. No copy is in flight when its buffer is reused or the thread block ends.
6. `commit_tmem` stands between a store to tensor memory and the matmul that reads it.
"""
