"""Paging as a transformation: a training forward pass in, a model to serve out."""
