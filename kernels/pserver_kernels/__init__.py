"""Array maths for pserver, with no I/O. Importing it loads neither Numba nor CuPy."""

from .selected_rows import SelectedRows, add_n, check_finite, complex_to_real, merge_rows, split_selected_rows

__all__ = ["SelectedRows", "add_n", "check_finite", "complex_to_real", "merge_rows", "split_selected_rows"]
