#!/bin/sh
# Cross-validate a frozen atto on PAPILA in five folds.
# Usage: papila.sh PAPILA OUTPUT, where PAPILA holds images/ and labels.csv. The same command resumes it.
set -eu

hrvrl-fast finetune "$1/images" --labels "$1/labels.csv" -o "$2" --size atto --region-share 0 --folds 5 --frozen
