"""Engines that are fast and wrong, in the ways that decoding loops most often are."""

import torch

from genbench.engines.eager import EagerEngine


class _Buggy(EagerEngine):
    # Those that have the bug.
    rows = slice(None)

    def _prefill(self, prompt):
        self._prompt_tokens = prompt.shape[1]
        return super()._prefill(prompt)


class DropsTheCache(_Buggy):
    """Each step sees its own token alone."""

    def _decode(self, tokens, position):
        logits, chosen = super()._decode(tokens, position)
        alone = self.model(input_ids=tokens[self.rows, None], use_cache=False).logits[:, -1]
        logits[self.rows], chosen[self.rows] = self._choose(alone)
        return logits, chosen


class RestartsPositions(_Buggy):
    """The new tokens are numbered from 0, as if there were no prompt."""

    def _decode(self, tokens, position):
        def renumber(_, arguments, named):
            named["position_ids"] = torch.full((len(tokens), 1), position)
            named["position_ids"][self.rows] -= self._prompt_tokens
            return arguments, named

        with self.model.register_forward_pre_hook(renumber, with_kwargs=True):
            return super()._decode(tokens, position)


class SwapsCaches(_Buggy):
    """After the prefill, each of its rows gets the cache of the one before."""

    def _prefill(self, prompt):
        choice = super()._prefill(prompt)
        for buffer in self._buffers:
            buffer[self.rows] = buffer[self.rows].roll(1, 0)
        return choice


BUGS = (DropsTheCache, RestartsPositions, SwapsCaches)


def plant(monkeypatch, bug, rows=slice(None)):
    """`--engine eager` then has it, in this process."""
    monkeypatch.setattr("genbench.engines.eager.EagerEngine", type(bug.__name__, (bug,), {"rows": rows}))
