"""The training loop, its four tasks, and the recipes of pretraining and fine-tuning."""
