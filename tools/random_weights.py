"""Random weights with which every layer affects the output, for tests and benchmarks that have no trained model.

A newly initialised encoder hides errors, because its layer scale of 1e-6 makes every block nearly the identity.
"""

import numpy as np
import torch
from torch import nn

from hrvrl_fast.models.heads import ProbeHead
from hrvrl_fast.models.network import Network
from hrvrl_fast.regions import normalize_pixels
from hrvrl_fast.spec import ModelSpec
from tools.synthetic import draw_fundus


@torch.no_grad()
def randomize_parameters[Model: nn.Module](model: Model) -> Model:
    """Randomise the parameters of a ConvNeXt from any library in place, and return it in evaluation mode."""
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "gamma", "scales")):
            parameter.uniform_(0.2, 0.6)
        elif parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.normal_(name.endswith("weight"), 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(0.2 * torch.rand_like(buffer))
    return model.eval()


@torch.no_grad()
def create_random_network(spec: ModelSpec, seed: int = 0) -> Network:
    """Return a network for `spec` with random weights, leaving the global random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(spec)
        randomize_parameters(network)
    if isinstance(network.head, ProbeHead):  # include a black image, so that masked subsets do not saturate the head
        photos = [draw_fundus(grade, 128, 128, grade)[0] for grade in range(5)] + [np.zeros((128, 128, 3), np.uint8)]
        feature_map = network.encoder(torch.from_numpy(normalize_pixels(np.stack(photos))))
        network.head.fit_standardization(network.encoder.pool_features(feature_map))
    return network
