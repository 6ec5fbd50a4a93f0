"""Whether training trained: the loss is finite, it falls, and compiled's first is eager's."""

import torch

from genbench.report.schema import Loss, Notice, Quality

# Of the spread of the tokens' losses. A mean would not do: on random weights, a wrong model has the same one.
_EAGER_LIMITS = {"float32": 0.005, "float16": 0.1, "bfloat16": 0.1}
# Of the loss itself, added to that spread, which a block of one token lacks.
_LEAST_SPREAD = 0.01


def judge(
    on_resident: list[torch.Tensor],
    of_steps: list[torch.Tensor],
    first_losses: tuple[torch.Tensor, torch.Tensor] | None,
    skipped_steps: int,
    dtype: str,
) -> Quality:
    """`on_resident` holds the forward passes' losses, of which the first came before any step."""
    if not all(each.isfinite().all() for each in (torch.stack(on_resident + of_steps), *(first_losses or ()))):
        return Quality(verdict="fail", reason="the loss is NaN or infinite. Check the weights, or try a wider --dtype.")
    difference = limit = None
    if first_losses:
        eager, compiled = first_losses
        difference = float((compiled - eager).abs().mean())
        limit = _EAGER_LIMITS[dtype] * float((eager - eager.mean()).abs().mean() + _LEAST_SPREAD * eager.mean())
    first, *later = torch.stack(on_resident).tolist()
    loss = Loss(
        first=first,
        lowest=min(later),
        last=later[-1],
        eager_difference=difference,
        eager_limit=limit,
        steps=len(of_steps),
        skipped_steps=skipped_steps,
    )
    fault = _fault(loss)
    return Quality(verdict="fail" if fault else "pass", reason=fault, loss=loss)


def warnings_of(loss: Loss | None, skipped_in_priming: int) -> list[Notice]:
    found = []
    if loss and loss.skipped_steps:
        message = f"the gradient scaler skipped {loss.skipped_steps} of {loss.steps} steps, whose gradients overflowed"
        remedy = "A skipped step is a little quicker than a real one. Use --dtype bfloat16 where the device has it."
        if loss.skipped_steps == skipped_in_priming:
            remedy = "They came while it found its scale, before any step was timed, so the times stand."
        found.append(Notice(code="skipped_steps", message=message, remedy=remedy))
    if loss and loss.falls and loss.last >= loss.first:
        message = "the loss fell, and then rose past its start: the fixed learning rate is too high for this model"
        found.append(Notice(code="loss_rose", message=message, remedy="The times stand. --grad-clip 1 may steady it."))
    return found


def _fault(loss: Loss) -> str | None:
    if not loss.matches_eager:
        return (
            f"compiled's first loss is {loss.eager_difference:.2g} nats a token from eager's, and the limit is "
            f"{loss.eager_limit:.2g}: it computes another model. Use --engine eager."
        )
    if loss.skipped_steps == loss.steps:
        return f"the gradient scaler skipped all {loss.steps} steps, so nothing was trained. Try a wider --dtype."
    if not loss.falls:
        return (
            f"the loss on the resident batch did not fall: it was {loss.first:.4f}, and at best {loss.lowest:.4f} "
            f"in {loss.steps} steps. Try a wider --dtype, or more --iterations."
        )
    return None
