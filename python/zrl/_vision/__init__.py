"""Turns images into embeddings with transformers, in a process that a rank starts for that alone."""
