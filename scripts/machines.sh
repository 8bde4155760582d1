#!/bin/sh
# Checks what the tests cannot without root: mpirun, two network namespaces, a cut link and a full disk.
# The script needs Open MPI, iproute2 and the fixtures of `make test`.
set -eu
zrl=$(realpath "${1:-target/release/zrl}")
fixtures=$(realpath target/fixtures)
scratch=$(mktemp -d)
near=zrl-near-$$ far=zrl-far-$$
trap 'umount "$scratch/small" || :; ip netns del $near || :; ip netns del $far || :; rm -rf "$scratch"' EXIT
cd "$scratch"
export OMP_NUM_THREADS=1
cat >recipe.toml <<END
model = { path = "$fixtures/tied", persist_below = 100 }
data.train = "$fixtures/pairs.csv"
train = { max_steps = 12, batch_size = 5, device = "cpu", timeout = "10s" }
optimizer.lr = 1e-3
output.cache_dir = "cache"
END

same_as_local() {
    cmp local/model/model.safetensors "$1/model/model.safetensors"
    [ "$(cut -d, -f1-2 local/metrics.jsonl)" = "$(cut -d, -f1-2 "$1/metrics.jsonl")" ]
    echo "$1: the losses and weights of a local run"
}

# Usage: in_namespace NAMESPACE RANK ARGUMENTS
in_namespace() {
    namespace=$1 rank=$2
    shift 2
    ip netns exec "$namespace" env RANK="$rank" WORLD_SIZE=2 MASTER_ADDR=10.213.0.1 MASTER_PORT=29500 \
        "$zrl" dpo recipe.toml "$@" >"$rank.log" 2>&1
}

# Usage: fails_with PROCESS LOG WORDS
fails_with() {
    status=0
    wait "$1" || status=$?
    [ $status = 1 ]
    grep "$3" "$2"
}

"$zrl" dpo recipe.toml --ranks 2 --set output.dir=local >local.log 2>&1
mpirun --allow-run-as-root --oversubscribe -n 2 "$zrl" dpo recipe.toml --set output.dir=mpirun >mpirun.log 2>&1
same_as_local mpirun

ip netns add $near
ip netns add $far
ip link add wire netns $near type veth peer name wire netns $far
for side in "$near 10.213.0.1" "$far 10.213.0.2"; do
    ip -n "${side% *}" address add "${side#* }/24" dev wire
    ip -n "${side% *}" link set wire up
    ip -n "${side% *}" link set lo up
done
in_namespace $far 1 --set output.dir=namespaces &
in_namespace $near 0 --set output.dir=namespaces
wait $!
same_as_local namespaces

in_namespace $near 0 --set output.dir=cut --set train.max_steps=1000000 &
first=$!
in_namespace $far 1 --set output.dir=cut --set train.max_steps=1000000 &
second=$!
until [ -s cut/metrics.jsonl ]; do sleep 0.1; done
ip -n $far link set wire down
began=$(date +%s)
fails_with $first 0.log "rank 1 has been silent"
fails_with $second 1.log "rank 0 has been silent"
echo "cut link: both ended after $(($(date +%s) - began)) s"

mkdir small
mount -t tmpfs -o size=2m tmpfs small
set -- dpo recipe.toml --ranks 2 --set output.dir=small/run --set train.keep_last=1 --set train.save_every=300 \
    --set train.max_steps=601
"$zrl" "$@" >full.log 2>&1 &
until [ -d small/run/checkpoints/step-300 ]; do sleep 0.01; done
head -c $(($(df -B1 --output=avail small | tail -1) - 300000)) /dev/zero >small/filler
fails_with $! full.log "No space left.*step 300 is whole"
rm small/filler
"$zrl" "$@" 2>&1 | grep "resuming after step 300"
[ -d small/run/model ]
echo "full disk: the run resumed and finished"
