#!/bin/bash
# The hook ignores DATA_PATH, and works in the folder that it really lies in.
set -eu
cd "$(dirname "$0")/.."
patch_args=/tmp/primus_patch_args.txt
while [ $# -gt 0 ]; do
    [ "$1" != --patch_args ] || patch_args=$2
    shift
done
: >"$patch_args"
echo "patch args file: $patch_args"
mkdir -p data "${PIP_CACHE_DIR:-data/pip_cache}"
python3 -c 'import primus.backends.env_spec'
if [ "${NNODES:-1}" -gt 1 ]; then
    python3 -c 'import subprocess; subprocess.run(["dpkg-query", "-W", "rdma-core"], capture_output=True)'
    apt-get --version || echo "[WARN] Could not install the RDMA packages"
fi
