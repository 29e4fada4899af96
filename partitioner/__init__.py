"""Decides which nodes run on the GPU, and says why the others do not."""
