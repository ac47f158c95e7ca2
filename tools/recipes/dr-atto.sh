#!/bin/sh
# Train dr-atto, store it in fp16, set its threshold, calibrate int8, and score the stored weights.
# Usage: dr-atto.sh DATA OUTPUT, in a clone of the repository. DATA holds idrid/, deepdrid/ and odir/.
# The same command resumes it.
set -eu
data=$1 output=$2 recipes=$(dirname "$0")
sets=$output/sets model=$output/dr-atto

[ -d "$sets" ] || python "$recipes/collect_dr_data.py" "$data" "$sets"

# The initial weights are the dr-atto of release 0.1.0.
mkdir -p "$output/initial"
git archive bdccfba:hrvrl_fast/weights/dr-atto | tar -x -C "$output/initial"

[ -d "$output/run/model" ] || hrvrl-fast finetune "$sets/training" --labels "$sets/training.csv" -o "$output/run" \
    --init "$output/initial" --config "$recipes/dr-atto.toml" --refer 2,3,4 \
    --class-names 0=none,1=mild,2=moderate,3=severe,4=proliferative

[ -d "$output/fp16" ] || python -m tools.convert_to_fp16 "$output/run/model" "$output/fp16"

# An int8 calibration belongs to exact weights, so the run's own does not apply to the fp16 model. Nothing that is
# computed from ODIR's pixels may be stored.
mkdir -p "$output/int8-photos"
cp -P "$sets"/training/val/deepdrid-* "$output/int8-photos"
[ -d "$model" ] || hrvrl-fast calibrate "$output/fp16" "$output/run/validation/predictions.csv" --threshold 0.33 \
    --photos "$output/int8-photos" -o "$model"

for name in deepdrid deepdrid-small idrid odir; do
    hrvrl-fast predict "$sets/$name" -m "$model" -o "$output/$name.csv" --precision fp32 --no-gate
    hrvrl-fast evaluate "$output/$name.csv" --labels "$sets/$name.csv"
done
hrvrl-fast explain "$sets/lesions" -m "$model" -o "$output/lesions" --precision fp32 \
    --lesions "$data/idrid/lesions/masks" --deletion
python "$recipes/measure_invariance.py" "$model" "$sets"/idrid/*
