"""What every other folder uses: argument checks, size limits, and JAX's modes and versions."""
