"""Two of the peers in tests and benchmarks send usage reports by default. This stops both before either is imported."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # its import now fails, and OpenVINO falls back on a stub

pytest_plugins = ["tests.finetuning_fixtures", "tests.inference_fixtures"]
