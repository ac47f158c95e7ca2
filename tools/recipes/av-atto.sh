#!/bin/sh
# Train av-atto, store it in fp16, and score the stored weights.
# Usage, from the checkout: tools/recipes/av-atto.sh AV OUTPUT, where AV holds drive/, hrf/ and les/.
# The same command resumes it.
set -eu
av=$1 output=$2

[ -d "$output/run/model" ] || hrvrl-fast pretrain "$av/drive/training" "$av/hrf/training" "$av/les/training" \
    -o "$output/run" --size atto --amp --recipe segmenter

[ -d "$output/av-atto" ] || python -m tools.convert_to_fp16 "$output/run/model" "$output/av-atto"

for name in drive hrf; do
    hrvrl-fast segment "$av/$name/test/images" -m "$output/av-atto" --truth "$av/$name/test/av" -o "$output/$name"
done
