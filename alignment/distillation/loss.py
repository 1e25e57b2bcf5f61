"""The distillation loss (Hinton et al. 2015), for one Yes/No judgment. The shape suffix N is judgments."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def soften_scores(scores_N: Tensor, temperature: float) -> Tensor:
    """Divide the log-odds of probabilities by `temperature`. Scores of 0 and 1 do not change."""
    return torch.sigmoid(torch.logit(scores_N.double()) / temperature).float()


def compute_distillation_loss(log_odds_N: Tensor, teacher_scores_N: Tensor, temperature: float) -> Tensor:
    """Compute the mean cross-entropy between the softened scores of the teacher and the student.

    Its minimum is at the teacher's log-odds for any temperature. One above 1 increases the weight of
    differences between scores near 0 or 1, which still rank responses.

    Args:
        log_odds_N: The student's log-odds that each criterion holds.
        teacher_scores_N: The teacher's scores, from 0 to 1.
        temperature: The divisor of both log-odds.

    Returns:
        The loss, multiplied by `temperature` so that its gradient's range does not depend on it.
    """
    targets_N = soften_scores(teacher_scores_N, temperature)
    return temperature * binary_cross_entropy_with_logits(log_odds_N.float() / temperature, targets_N)
