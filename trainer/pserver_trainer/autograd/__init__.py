"""A small reverse-mode tape over NumPy. `pserver.autograd` exports the public part."""
