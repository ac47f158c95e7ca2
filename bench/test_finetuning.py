"""The parts of fine-tuning outside the encoder: augmentation and fitting the probe."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from joblib import parallel_config
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from threadpoolctl import threadpool_limits
from torchvision.transforms import v2

from bench.harness import DEVICE, Benchmark
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.datasets.decoded_cache import DecodedCache, write_decoded_cache
from hrvrl_fast.models.heads import ProbeHead
from hrvrl_fast.training.augmentation import augment_views, create_noise_field, draw_parameters
from hrvrl_fast.training.finetuning_recipes import RECIPES
from hrvrl_fast.training.probe import FOLDS, STRENGTHS, ProbeExamples, fit_probe
from tools.synthetic import draw_fundus, save_image

SIDE, COUNT = 512, 8


def test_augmented_views(run_benchmark, tmp_path):
    paths = [save_image(tmp_path / f"{seed}.jpg", draw_fundus(seed, 2240, 1488)[0]) for seed in range(COUNT)]
    write_decoded_cache(
        tmp_path / "cache", list(range(COUNT)), (SIDE, SIDE, 3), lambda row: load_framed(paths[row], "disc", SIDE)[0]
    )
    cache, settings, random = (
        DecodedCache.open(tmp_path / "cache"),
        replace(RECIPES["default"].augmentation, regions=0),
        np.random.default_rng(0),
    )
    downscaled_paths = [save_image(tmp_path / f"downscaled-{row}.jpg", cache.read(row)) for row in range(COUNT)]
    bicubic = v2.InterpolationMode.BICUBIC
    transform = v2.Compose(
        [
            v2.Resize(SIDE, bicubic),
            v2.CenterCrop(SIDE),
            v2.RandomAffine(settings.rotation, scale=settings.zoom, interpolation=bicubic),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(),
            v2.ColorJitter(settings.brightness),
            v2.PILToTensor(),
        ]
    )

    noise = create_noise_field(SIDE).to(DEVICE)

    def augment_batch():
        photos = torch.empty(COUNT, *cache.shape, dtype=torch.uint8)
        cache.read_rows(range(COUNT), photos.numpy())
        parameters = torch.from_numpy(draw_parameters(random, settings, COUNT, SIDE)[0])
        return augment_views(photos.to(DEVICE), parameters.to(DEVICE), noise, settings)

    run_benchmark(
        Benchmark(
            "Augment a photograph for fine-tuning",
            {"ours, from the decoded cache": augment_batch},
            {
                "torchvision, from downscaled JPEGs": lambda: [
                    transform(Image.open(path)) for path in downscaled_paths
                ],
                "torchvision, from the JPEGs": lambda: [transform(Image.open(path)) for path in paths],
            },
            items=COUNT,
        )
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_probe(run_benchmark):
    """Use two classes, so that both search the same penalties, and a decaying spectrum like real embeddings have."""
    count, width, random = 4000, 384, np.random.default_rng(0)
    factors = random.normal(size=(count, width))
    targets = (factors[:, :30].sum(1) + 3 * random.normal(size=count) > 0).astype(int)
    embeddings = (factors / np.arange(1, width + 1) ** 0.8 @ random.normal(size=(width, width))).astype(np.float32)
    embeddings += 100 * random.normal(size=width).astype(np.float32)
    head, examples = (
        ProbeHead(width, 2),
        ProbeExamples(embeddings, targets, np.arange(count), np.ones(count, bool), np.ones(count)),
    )
    head.fit_standardization(torch.from_numpy(embeddings))
    features = head.compute_features(torch.from_numpy(embeddings)).numpy()
    alphas = [strength * count / 2 for strength in STRENGTHS]
    peer = LogisticRegressionCV(alphas=alphas, cv=FOLDS, scoring="neg_log_loss")

    def fit_peer():
        """Use one thread per fold, because BLAS threads make these small products several times slower."""
        with threadpool_limits(1), parallel_config("threading", n_jobs=-1):
            peer.fit(features, targets)

    run_benchmark(
        Benchmark(
            "Fit the probe, cross-validated, 4,000 x 384",
            {"ours": lambda: fit_probe(head, examples, 0)},
            {"scikit-learn LogisticRegressionCV": fit_peer},
            rounds=3,
        )
    )
