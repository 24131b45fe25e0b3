#!/bin/sh
# Usage, in a fresh mount namespace: become_user.sh CLOSED:CLOSED... NEEDED:NEEDED... UID GID UMASK COMMAND...
# Covers each closed folder with an open one that shows only the needed paths, then runs as the user.
set -eu
closed=$1 needed=$2 uid=$3 gid=$4
umask 022
mount --rbind / /mnt
IFS=:
for folder in $closed; do
    mount -t tmpfs -o mode=755 tmpfs "$folder"
done
for path in $needed; do
    [ -e "$path" ] && continue
    if [ -d "/mnt$path" ]; then mkdir -p "$path"; else install -D /dev/null "$path"; fi
    mount --bind "/mnt$path" "$path"
done
umount --lazy /mnt
umask "$5"
shift 5
cd /
exec setpriv --reuid "$uid" --regid "$gid" --clear-groups "$@"
