#!/bin/sh
# Usage, in a fresh mount namespace: enter.sh ROOT CHANGES SHARED:SHARED... COMMAND...
# Runs a command on the machine that ROOT holds. What it writes there goes to CHANGES/upper, and ROOT stays as it
# is. The shared folders are this machine's.
set -eu
root=$1 changes=$2 shared=$3
shift 3
mkdir -p "$changes/upper"
# Each command needs a work folder of its own.
own=$(mktemp -d "$changes/mount-XXXXXX")
mkdir "$own/work" "$own/root"
mount -t overlay -o "lowerdir=$root,upperdir=$changes/upper,workdir=$own/work,index=off" overlay "$own/root"
mount --make-unbindable "$own/root"
IFS=:
for folder in /proc /sys /dev /etc/ssl/certs $shared; do
    mkdir -p "$own/root$folder"
    mount --rbind "$folder" "$own/root$folder"
done
here=$PWD
cd "$own/root"
# Unlike chroot, this lets the command make namespaces of its own.
pivot_root . mnt
umount --lazy /mnt
cd "$here" 2>/dev/null || cd /
exec "$@"
