"""A small reverse-mode tape over NumPy, for real and complex values. A lookup's gradient stays sparse."""

from pserver_trainer.autograd.einsum import einsum
from pserver_trainer.autograd.ops import add_n, conj, imag, lookup, real
from pserver_trainer.autograd.tensor import Tensor, record

__all__ = ["Tensor", "add_n", "conj", "einsum", "imag", "lookup", "real", "record"]
