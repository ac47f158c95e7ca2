"""`python -m tools.convert_to_fp16 MODEL OUTPUT` stores a model with fp16 matrices and an fp32 head."""

import sys
from pathlib import Path

from hrvrl_fast.models.serialization import load_model, save_model

if __name__ == "__main__":
    source, output = map(Path, sys.argv[1:])
    save_model(load_model(source), output, half=True)
