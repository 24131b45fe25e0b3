#!/bin/bash
# Usage: unshare --map-root-user --mount with_gpus.sh FOLDER COMMAND...
# Runs a command on a machine whose /sys/class is FOLDER/class, and whose /dev/kfd can be opened.
set -eu
folder=$1
shift
mkdir -p "$folder/dev"
mount --rbind /dev "$folder/dev"
mount -t tmpfs tmpfs /dev
ln -s "$folder"/dev/{null,zero,urandom,random,shm,fd,stdin,stdout,stderr} /dev/
touch /dev/kfd
if [[ -d $folder/class/infiniband ]]; then
    mkdir /dev/infiniband
    touch /dev/infiniband/uverbs0
fi
mount --bind "$folder/class" /sys/class
exec "$@"
