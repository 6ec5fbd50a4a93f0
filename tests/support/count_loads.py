"""Usage: TRITON_INTERPRET=1 python -m support.count_loads [FORMAT...]. The bytes that one layer of an 8B step loads.

Weights and the KV cache count each time that they are loaded. Activations count once for each kernel that loads them:
all its programs share those few bytes, which the card's L2 cache then holds.
"""

import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from support.gpu_step import FORMATS, SHAPES, candidates, empty_decoder, step_inputs


def most_split(kernels, family="Triton"):
    """Of the first tiling in the family. Each split is more for the next kernel to load."""
    tiling = next(name for name in kernels if name.startswith(family)).rpartition(" in ")[0]
    return [name for name in kernels if name.startswith(f"{tiling} in ")][-1]


def count_loads(decoder, rows, length, family="Triton"):
    """The bytes loaded by kind, and the bytes of the weights and of the filled cache."""
    matmuls, attentions = candidates(decoder, rows, length)
    ids, position, cache, tables = step_inputs(decoder, rows, length, 2 * length)
    weights = [each for (matrix,) in decoder._matrices.values() for each in matrix[:2] if each is not None]
    spans = [
        (each.data_ptr(), each.nbytes, kind) for kind, held in (("weights", weights), ("cache", cache)) for each in held
    ]
    loaded, activations = Counter(), []
    load, launch = InterpreterBuilder.create_masked_load, GridExecutor.__call__

    def counted_load(builder, pointers, mask, *others):
        values, addresses = load(builder, pointers, mask, *others), pointers.data[mask.data]
        if addresses.size:
            first, size = int(addresses[0]), values.data.itemsize
            if kind := next((kind for start, length, kind in spans if start <= first < start + length), None):
                loaded[kind] += size * addresses.size
            else:
                activations.append((size, addresses))
        return values

    def counted_launch(*arguments, **options):
        launch(*arguments, **options)
        # Most programs repeat another's load, which is quicker to drop whole.
        distinct = {(size, each.tobytes()): each for size, each in activations}
        for size in {size for size, _ in distinct}:
            addresses = np.concatenate([each for key, each in distinct.items() if key[0] == size])
            loaded["activations"] += size * len(np.unique(addresses))
        activations.clear()

    chosen = {name: each[most_split(each, "Triton" if name == "head" else family)] for name, each in matmuls.items()}
    with (
        mock.patch.object(InterpreterBuilder, "create_masked_load", counted_load),
        mock.patch.object(GridExecutor, "__call__", counted_launch),
    ):
        decoder.logits(ids, position, cache, tables, chosen, attentions[most_split(attentions)])
    filled = sum(each[:, :, :length].nbytes for each in cache)
    return loaded, {"weights": sum(each.nbytes for each in weights), "cache": filled}


if __name__ == "__main__":
    # A layer's share of the head. In 16 bits the interpreter's values are wrong, which changes no address.
    shape = replace(SHAPES["8B"], vocabulary=4096)
    for quantize in sys.argv[1:] or FORMATS:
        # In 16 bits, int4 is unpacked by PTX, which the interpreter cannot run.
        dtype = torch.float32 if quantize == "int4" else torch.bfloat16
        for rows in (1, 16):
            loaded, held = count_loads(empty_decoder(shape, quantize, dtype, "cpu"), rows, 128)
            print(
                f"{quantize}, batch {rows}: {loaded.total() / sum(held.values()):.3f} times", dict(loaded), flush=True
            )
