"""Tiled attention in plain XLA, for any device.

Loops over tiles and KV blocks have traced bounds, so cost follows the real lengths. Only one block
of pages is gathered at a time.
"""
