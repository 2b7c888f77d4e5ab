"""The dense layers of examples/click_model.py in PyTorch, whose environment cannot import that."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

COUNTS, BOTTOM, TOP = 13, (512, 256), (512, 256)


def _layers(sizes: Sequence[int]) -> list[Any]:
    pairs = itertools.pairwise(sizes)
    return [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(True))]


def pair_products(vectors: Any, left: Any, right: Any) -> Any:
    """As PyTorch's users write it."""
    return torch.bmm(vectors, vectors.transpose(1, 2))[:, left, right]


class Dlrm(torch.nn.Module):
    """Takes the counts, and the tables' rows side by side, and returns the logits."""

    def __init__(
        self, tables: int, width: int, products: Callable[..., Any] = pair_products
    ) -> None:
        super().__init__()
        self.shape, self.products = (tables + 1, width), products
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom = torch.nn.Sequential(*_layers([COUNTS, *BOTTOM, width]))
        top = _layers([width + self.pairs.shape[1], *TOP])
        self.top = torch.nn.Sequential(*top, torch.nn.Linear(TOP[-1], 1))

    def forward(self, counts: Any, rows: Any) -> Any:
        vector = self.bottom(counts)
        stacked = torch.cat([vector, rows], 1).view(-1, *self.shape)
        return self.top(torch.cat([vector, self.products(stacked, *self.pairs)], 1))
