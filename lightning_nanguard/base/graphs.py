"""Looking into the autograd graph behind a loss, without recursion."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Yield each node of a tensor's graph once, the nearest first."""
    waiting = deque([] if loss.grad_fn is None else [loss.grad_fn])
    seen = set(waiting)
    while waiting:
        yield (node := waiting.popleft())
        fresh = {parent: None for parent, _ in node.next_functions if parent is not None and parent not in seen}
        seen.update(fresh)
        waiting.extend(fresh)


def is_function_of(loss: Tensor, other: Tensor) -> bool:
    """Say whether a loss is another tensor, or has been made from that one alone, as by a division by a number."""
    node = loss.grad_fn
    while node is not None and node is not other.grad_fn:
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        node = parents[0] if len(parents) == 1 else None
    return node is not None
