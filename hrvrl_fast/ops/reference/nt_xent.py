"""The contrastive loss of pretraining.

Each of the 2n vascular views a_i is an anchor. Its sibling is the positive, and the m non-vascular views b_k are the
only negatives. With p_i = a_i . sibling / T and s_ik = a_i . b_k / T,

    loss = mean_i [ log(exp(p_i) + sum_k exp(s_ik)) - p_i ].
"""

import torch
from torch import Tensor


def nt_xent_reference(first: Tensor, second: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    with torch.autocast(first.device.type, enabled=False):
        first, second, negatives = first.float(), second.float(), negatives.float()
        positive = (first * second).sum(1, keepdim=True).repeat(2, 1)
        similarity = torch.cat([positive, torch.cat([first, second]) @ negatives.T], 1)
        return -(similarity / temperature).log_softmax(1)[:, 0].mean()
