"""Grouped products: each row times the matrix of its own expert, plain or in int8 or int4."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch.nn.functional import linear

from genbench.kernels.cpu import grouped_integer_linear, grouped_integer_linear_operator
from genbench.models.integer import DynamicLinear, IntegerLinear, restore, times_codes


class GroupedLinear(IntegerLinear):
    """A layer for each expert. Their codes and scales are stacked, as each would hold them alone."""

    def __init__(self, layers: Iterator[IntegerLinear], count: int) -> None:
        """The layers have no bias, and are let go one by one."""
        first = next(layers)
        super().__init__(torch.Size((first.out_features, first.in_features)), None, first.bits, first.weight)
        self.num_experts = count
        # None where only the weights are rounded.
        self.instructions = first.instructions if isinstance(first, DynamicLinear) else None
        self._register(part.new_empty(count, *part.shape) for part in first.parameters())
        for expert, layer in zip(range(count), chain([first], layers), strict=True):
            for stack, part in zip(self.parameters(), layer.parameters(), strict=True):
                stack[expert] = part

    def forward(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        # The kernel would read past the weights.
        if rows.shape != (len(experts), self.in_features):
            raise ValueError(f"{len(experts)} rows of {self.in_features} inputs were due, not {tuple(rows.shape)}")
        compiling = torch.compiler.is_compiling()
        if self.instructions:
            product = grouped_integer_linear_operator if compiling else grouped_integer_linear
            out: torch.Tensor = product(
                rows, experts, self.codes, self.scales, self.out_features, self.bits, self.instructions
            )
            return out
        assert self.scales is not None
        if compiling:
            return times_codes(rows.float(), self.codes[experts], self.scales[experts], self.bits).to(rows.dtype)
        return _by_expert(rows, experts, self._restored_product)

    def _restored_product(self, rows: torch.Tensor, expert: int) -> torch.Tensor:
        assert self.scales is not None
        return linear(rows, restore(self.codes[expert], self.scales[expert], self.bits, rows.dtype)[:, : rows.shape[1]])


def plain_product(rows: torch.Tensor, experts: torch.Tensor, weight: torch.Tensor, *, gathers: bool) -> torch.Tensor:
    """Compiled, gathering copies nothing and waits for no host, but reads an expert once for each of its rows."""
    if not torch.compiler.is_compiling():
        return _plain_product(rows, experts, weight)
    out: torch.Tensor = (rows[:, None] * weight[experts]).sum(-1) if gathers else _plain_operator(rows, experts, weight)
    return out


def _by_expert(
    rows: torch.Tensor, experts: torch.Tensor, multiply: Callable[[torch.Tensor, int], torch.Tensor]
) -> torch.Tensor:
    in_order, places = experts.sort()
    hit, counts = in_order.unique_consecutive(return_counts=True)
    products = torch.cat(list(map(multiply, rows[places].split(counts.tolist()), hit.tolist())))
    return torch.empty_like(products).index_copy_(0, places, products)


def _plain_product(rows: torch.Tensor, experts: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _by_expert(rows, experts, lambda its_rows, expert: linear(its_rows, weight[expert]))


_plain_operator = torch.library.custom_op("genbench::grouped_linear", _plain_product, mutates_args=())
_plain_operator.register_fake(lambda rows, experts, weight: rows.new_empty(len(rows), weight.shape[1]))
