#!/bin/sh
# Cross-validate a frozen atto on ODIR: regression of the age, and the seven diseases as a multilabel task.
# Usage: odir.sh ODIR OUTPUT, where ODIR holds images/ and labels.csv. The same command resumes it.
set -eu
data=$1 output=$2

cross_validate() {
    run=$output/$1
    shift
    [ -d "$run/model" ] || hrvrl-fast finetune "$data/images" --labels "$data/labels.csv" -o "$run" \
        --size atto --frozen --region-share 0 --folds 5 "$@"
}

cross_validate age --task regression --label-column age
cross_validate diseases --task multilabel --label-column retinopathy --label-column glaucoma --label-column cataract \
    --label-column amd --label-column hypertension --label-column myopia --label-column other
