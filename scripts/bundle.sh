#!/bin/sh
# Packs all that scripts/gpu_check needs, but for Python, torch and numpy, into target/gpu-check.tar.xz.
# The one optional argument is the program to pack.
set -eu
zrl=${1:-target/release/zrl}
limit=$((50 * 1024 * 1024))
bundle=target/gpu-check
peers=target/gpu-check-peers
# The limit leaves room for pandas and pyarrow in two Pythons. On another, the machine has to have them.
pythons=${BUNDLE_PYTHONS:-3.12 $(.venv/bin/python -c 'import sys; print(f"3.{max(11, sys.version_info.minor)}")')}

# One thread compresses best, since each thread starts with an empty dictionary.
compress() {
    xz --threads=1 --x86 --lzma2=preset=6,dict=64MiB "$@"
}

# Compressing the peers takes minutes, so it is repeated only when one of its inputs has changed.
inputs="$pythons $(cat requirements/peers.txt packaging/pack_peers.py "$0" | sha256sum)"
if [ ! -d $bundle/site ] || [ ! -f $peers.xz ] || [ "$inputs" != "$(cat $peers.inputs 2>/dev/null)" ]; then
    rm -rf $bundle $peers.*
    (cd target && ../.venv/bin/python ../packaging/pack_peers.py ../requirements/peers.txt gpu-check/site $pythons) \
        > $peers.list
    tar -C target --blocking-factor=1 -cf $peers.tar --files-from=$peers.list
    # Without the two empty blocks that end an archive, tar reads on into the archive that is appended below.
    truncate --size=-1024 $peers.tar
    compress < $peers.tar > $peers.xz
    rm $peers.tar $peers.list
    echo "$inputs" > $peers.inputs
fi

find $bundle -mindepth 1 -maxdepth 1 ! -name site -exec rm -r {} +
mkdir $bundle/scripts $bundle/fixtures $bundle/recipes
strip -o $bundle/zrl "$zrl"
cp -r scripts/gpu_check scripts/running.py scripts/shapes.py $bundle/scripts
cp recipes/llama8b.toml recipes/llama8b-one-gpu.toml $bundle/recipes
(cd target/fixtures && cp -r tied other untied aligned untied-adapter pairs.csv dpo.json sft.json ./*-dpo.json ../gpu-check/fixtures)

tar -C target --exclude=gpu-check/site --exclude=__pycache__ -cf $bundle.tar gpu-check
compress < $bundle.tar | cat $peers.xz - > $bundle.tar.xz
rm $bundle.tar
size=$(wc -c < $bundle.tar.xz)
echo "$bundle.tar.xz: $((size / 1024 / 1024)) MiB"
if [ "$size" -ge $limit ]; then
    echo "The bundle must stay under $((limit / 1024 / 1024)) MiB. Name fewer Pythons in BUNDLE_PYTHONS." >&2
    exit 1
fi
