"""The tape: values that remember how they were made, and the walk that sends gradients back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pserver_kernels import SelectedRows, add_n, check_finite, complex_to_real
from pserver_kernels.arrays import as_values, check_unmasked

Array: TypeAlias = NDArray[Any]
Gradient: TypeAlias = Array | SelectedRows
# Maps the gradient of an operation's output to that of one input. It must not write to its argument,
# and may return a view of it.
Rule: TypeAlias = Callable[[Array], Gradient]


class RemoteTable(Protocol):
    """What the tape needs of a table on the shards."""

    def pull(self, ids: Any) -> Array: ...


class Tensor:
    """An array on the tape. Integers and booleans become float64; any other array is kept, not copied."""

    __slots__ = ("_edges", "_operation", "_origin", "grad", "requires_grad", "value")

    def __init__(self, value: ArrayLike, requires_grad: bool = False) -> None:
        check_unmasked(value, "Tensor: value")
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"Tensor: the value has dtype {array.dtype}, expected real or complex numbers")
        self.value: Array = array if array.dtype.kind in "fc" else array.astype(np.float64)
        self.requires_grad = requires_grad
        self.grad: Gradient | None = None
        self._operation = "Tensor"
        self._edges: Sequence[tuple[Tensor, Rule]] = ()
        self._origin: tuple[RemoteTable, Array] | None = None

    def __repr__(self) -> str:
        return f"Tensor({self.value!r}, requires_grad={self.requires_grad})"

    def backward(
        self, upstream: ArrayLike | None = None, *, check_finite: bool = False
    ) -> dict[Any, tuple[Array, Array]]:
        """Add this value's gradient to `.grad` of every leaf that requires one.

        `upstream` has this value's shape, and may be left out for a single real number. With
        `check_finite`, a NaN or infinity in any gradient raises ValueError and no `.grad` changes.

        Returns `{table: (ids, values)}` for the tables that were looked up, ready for `client.push`.
        """
        if not self.requires_grad:
            raise ValueError("backward: no input of this value was made with requires_grad=True")
        reached = _walk(self, _upstream(self.value, upstream), check_finite)
        for leaf, gradient in reached:
            leaf.grad = gradient if leaf.grad is None else add_n([leaf.grad, gradient])
        return _by_table(reached)


Operand: TypeAlias = Tensor | ArrayLike


def as_tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(x)


def record(operation: str, value: ArrayLike, *edges: tuple[Tensor, Rule]) -> Tensor:
    """Put the result of an operation on the tape. Each edge pairs an input with the rule for its gradient.

    A rule maps the gradient of the result to that of its input, which it gets read-only. The rule of an input
    that needs no gradient is never called.
    """
    if not isinstance(operation, str) or isinstance(value, Tensor):
        raise TypeError("record: expected a name and then an array; for a Tensor, pass its .value")
    for position, edge in enumerate(edges):
        if not (
            isinstance(edge, tuple) and len(edge) == 2 and isinstance(edge[0], Tensor) and callable(edge[1])
        ):
            raise TypeError(f"{operation}: edge {position} is {edge!r}, expected a (Tensor, rule) pair")
    output = Tensor(value)
    output._operation = operation
    output._edges = [edge for edge in edges if edge[0].requires_grad]
    output.requires_grad = bool(output._edges)
    return output


def pulled(table: RemoteTable, ids: Array, rows: Array) -> Tensor:
    """Make the leaf that stands for `table`'s rows at `ids`."""
    leaf = Tensor(rows, requires_grad=True)
    leaf._origin = (table, ids)
    return leaf


def _upstream(value: Array, upstream: ArrayLike | None) -> Array:
    if upstream is None:
        if value.size != 1 or value.dtype.kind == "c":
            raise ValueError(
                f"backward: the value is {value.dtype} of shape {value.shape}, expected one real number; "
                "reduce it to a loss or pass upstream="
            )
        return np.ones_like(value)
    gradient = Tensor(upstream).value
    if gradient.shape != value.shape:
        raise ValueError(f"backward: upstream has shape {gradient.shape}, expected {value.shape}")
    return gradient


def _walk(root: Tensor, upstream: Array, checked: bool) -> list[tuple[Tensor, Gradient]]:
    """Return the leaves under `root`, each with a gradient of its own."""
    received: dict[Tensor, list[Gradient]] = {}

    def send(node: Tensor, gradient: Gradient, subject: str) -> None:
        if not isinstance(gradient, SelectedRows):
            gradient = as_values(gradient, f"the values of {subject}")
        if gradient.shape != node.value.shape:
            raise ValueError(
                f"{subject} has shape {gradient.shape}, expected its input's, {node.value.shape}"
            )
        if checked:
            check_finite(gradient, subject)
        received.setdefault(node, []).append(complex_to_real(gradient, node.value.dtype))

    send(root, upstream, "backward: upstream")
    leaves: list[tuple[Tensor, Gradient]] = []
    for node in _outputs_first(root):
        terms = received.pop(node)
        total = terms[0] if len(terms) == 1 and node._edges else add_n(terms)
        if not node._edges:
            leaves.append((node, total))
            continue
        dense = total.to_dense() if isinstance(total, SelectedRows) else np.asarray(total).view()
        dense.flags.writeable = False  # Other rules, and the caller, may have the same array.
        for parent, rule in node._edges:
            send(parent, rule(dense), f"the gradient of {node._operation}")
    return leaves


def _outputs_first(root: Tensor) -> list[Tensor]:
    """Order the graph so that a node follows all its users, without recursion."""
    users = {root: 0}
    unvisited = [root]
    while unvisited:
        for parent, _ in unvisited.pop()._edges:
            if parent not in users:
                unvisited.append(parent)
            users[parent] = users.get(parent, 0) + 1
    order = [root]
    for node in order:
        for parent, _ in node._edges:
            users[parent] -= 1
            if not users[parent]:
                order.append(parent)
    return order


def _by_table(leaves: list[tuple[Tensor, Gradient]]) -> dict[Any, tuple[Array, Array]]:
    terms: dict[RemoteTable, list[tuple[Array, Array]]] = {}
    for leaf, gradient in leaves:
        if leaf._origin is None:
            continue
        table, ids = leaf._origin
        if not isinstance(gradient, SelectedRows):
            values = gradient
        elif ids.ndim:
            ids, values = ids[gradient.rows], gradient.values
        else:
            values = gradient.to_dense()
        terms.setdefault(table, []).append((ids.reshape(-1), values.reshape(-1, values.shape[-1])))
    return {table: _concatenate(pairs) for table, pairs in terms.items()}


def _concatenate(pairs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(pairs) == 1:
        return pairs[0]
    ids, values = zip(*pairs, strict=True)
    return np.concatenate(ids), np.concatenate(values)
