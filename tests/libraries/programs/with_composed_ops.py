"""What the facade composes from aiograd's ops, and `spectral_norm`."""

import torch
from common import *
from torch import linalg, nn

x = data("x", 2, 4, 4).requires_grad_()
normed = seed(nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(4, 2, 2)))
normed.parametrizations.weight[0]._v.copy_(data("v", 8))
left, values, right = torch.svd_lowrank(x[0], 4)
windows = [getattr(torch, f"{name}_window") for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")]
BOTH = (False, True)
scores, targets = x.permute(1, 0, 2).log_softmax(2), torch.tensor([[1, 1, 2], [3, 2, 2]])
CASES = {
    "ctc": [
        nn.CTCLoss(0, reduction, True)(scores, targets, steps, sizes)
        for reduction in ("none", "mean")
        for steps, sizes in [((4, 3), (3, 2)), ((4, 3), (0, 3))]
    ],
    "windows": [window(size, periodic) for window in windows for size in (0, 1, 6) for periodic in BOTH],
    "lu": [part for each in (x, x[:, :3], x[..., :3]) for part in torch.lu_unpack(*linalg.lu_factor(each))],
    "lu_solve": [linalg.lu_solve(*linalg.lu_factor(x), x[0].cos(), left=a, adjoint=b) for a in BOTH for b in BOTH],
    "ranks": [linalg.matrix_rank(x[:, :2].mT @ x[:, :2]), linalg.matrix_rank(x, atol=1.0), left * values @ right.T],
    "layers": [nn.LocalResponseNorm(2, 0.5)(x), nn.ChannelShuffle(2)(x), normed(x), normed(x), normed.eval()(x)],
    "others": [x.msort(), x.detach().round().heaviside(torch.ones(1)), *torch.unravel_index(torch.arange(6), (2, 3))],
}

for name, results in CASES.items():
    keep(name, joined := torch.cat([each.flatten().float() for each in results]))
    if joined.requires_grad:
        keep(f"{name} gradient", *torch.autograd.grad(joined @ data("c", len(joined)), x))
finish()
