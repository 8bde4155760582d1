#!/bin/sh
# Packs all that scripts/gpu_check needs, but for Python, torch and numpy, into target/gpu-check.tar.xz.
set -eu
limit=$((50 * 1024 * 1024))
bundle=target/gpu-check
pip=".venv/bin/pip install --quiet --no-compile --disable-pip-version-check --only-binary :all:"

rm -rf $bundle
mkdir -p $bundle/scripts $bundle/fixtures
strip -o $bundle/zrl target/release/zrl
cp -r scripts/gpu_check scripts/running.py $bundle/scripts
(cd target/fixtures && cp -r tied other untied aligned untied-adapter pairs.csv dpo.json sft.json ./*-dpo.json ../gpu-check/fixtures)

# The bundle brings transformers, for a machine that lacks it. Only its dependency regex needs a build for each Python.
$pip --target $bundle/site "$(grep ^transformers requirements/test.txt)" "$(grep ^tokenizers requirements/test.txt)"
rm -rf $bundle/site/numpy* $bundle/site/hf_xet* $bundle/site/bin
regex=$(basename $bundle/site/regex-*.dist-info .dist-info | sed 's/-/==/')
for python in 3.11 3.12 3.13 3.14; do
    $pip --target $bundle/regex --upgrade --python-version $python --platform "manylinux_2_28_$(uname -m)" "$regex"
    cp $bundle/regex/regex/*.so $bundle/site/regex
done
rm -r $bundle/regex

tar -C target --exclude __pycache__ -cf - gpu-check | xz -3 -T0 > $bundle.tar.xz
size=$(wc -c < $bundle.tar.xz)
echo "$bundle.tar.xz: $((size / 1024 / 1024)) MiB"
[ "$size" -lt $limit ]
