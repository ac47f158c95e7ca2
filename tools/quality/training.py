"""`python -m tools.quality.training DATA OUTPUT` trains `quality-atto`. The same command resumes it.

It uses the product's training loop with a task of its own. `finetune` does not fit: its augmentation blurs and shades
a view without changing the label, and graders label a photograph as poor without naming the reason. The loss is

    -t log p(good) - (1 - t) log sum(p(r) for r in reasons),

so the synthetic defects, whose reason is known, decide which reason a real photograph gets.
"""

from pathlib import Path

import click
import numpy as np
import torch

from hrvrl_fast.inference.quality import CLASSES
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.spec import ClassifierSpec, Referral
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Settings
from hrvrl_fast.training.task import Task, create_decay_groups
from tools.quality.drawing import SIZE
from tools.quality.samples import SampleGenerator

PHASES = (400, 6e-4), (400, 4e-4), (260, 2.5e-4)  # steps and rate; only the first trains the stem and the first stage
BATCH_SIZE = 32
MIN_QUALITY_SCORE = 0.55  # the highest, in steps of 0.05, that refuses at most 3% of DeepDRiD's good validation split
REFERRAL = Referral(CLASSES[1:], round(1 - MIN_QUALITY_SCORE, 2), target_sensitivity=0.8)
CLASSIFIER = ClassifierSpec(CLASSES, "mlp", input_size=SIZE, referral=REFERRAL)


class QualityTask(Task):
    title, batch_size = "Training", BATCH_SIZE

    def __init__(self, network: Network, generator: SampleGenerator, seed: int) -> None:
        super().__init__()
        self.network, self.generator, self.seed = network, generator, seed

    def create_batch(self, step):
        rng = np.random.default_rng([self.seed, step])
        views, gradability, reasons = zip(*(self.generator.draw_sample(rng) for _ in range(BATCH_SIZE)), strict=True)
        return {"views": np.stack(views), "gradability": np.float32(gradability), "reasons": np.stack(reasons)}

    def forward(self, batch):
        encoder, target = self.network.encoder, batch["gradability"]
        log_probabilities = self.network.head(encoder.pool_features(encoder(region_mask(batch["views"])))).log_softmax(
            1
        )
        log_reasons = log_probabilities.masked_fill(~batch["reasons"], -torch.inf).logsumexp(1)
        return {"loss": -(target * log_probabilities[:, 0] + (1 - target) * log_reasons).mean()}

    def get_parameter_groups(self):
        head_groups = [{**group, "adam": True} for group in create_decay_groups(self.network.head.parameters(), 3)]
        return head_groups + create_decay_groups(self.network.encoder.parameters())


def train_phase(network: Network, generator: SampleGenerator, directory: Path, phase_index: int) -> None:
    """Train `network` in `directory`/run unless that is done, and write it in fp16 to `directory`/model."""
    if (directory / "model").is_dir():
        return
    for module in (network.encoder.stem, network.encoder.stages[0]):
        module.requires_grad_(phase_index == 0)
    step_count, rate = PHASES[phase_index]
    settings = Settings(step_count, rate, warmup_steps=20, weight_decay=0.02, muon=True, clip=1, seed=phase_index)
    (directory / "run").mkdir(parents=True, exist_ok=True)
    train_task(QualityTask(network, generator, phase_index), directory / "run", settings, create_training_plan())
    save_model(network.cpu(), directory / "model", half=True)


@click.command()
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
def main(data_directory: Path, output: Path) -> None:
    """Train on the training splits of DATA_DIRECTORY/deepdrid, idrid and av, and write OUTPUT/phase-3/model."""
    torch.manual_seed(0)
    generator, network = SampleGenerator(data_directory), initialize_network("imagenet", "atto", CLASSIFIER)
    for phase_index in range(len(PHASES)):
        train_phase(network, generator, directory := output / f"phase-{phase_index + 1}", phase_index)
        network = load_model(directory / "model").train()


if __name__ == "__main__":
    main()
