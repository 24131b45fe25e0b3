#!/bin/sh
# Usage, in a fresh mount namespace: become_user.sh FOLDER:FOLDER... UID GID UMASK COMMAND...
# Covers root's closed home with an open one that shows only the folders, then runs as the user.
set -eu
needed=$1 uid=$2 gid=$3
umask 022
mount --bind /root /mnt
mount -t tmpfs -o mode=755 tmpfs /root
IFS=:
for folder in $needed; do
    case $folder in /root/*)
        mkdir -p "$folder"
        mount --bind "/mnt/${folder#/root/}" "$folder"
        ;;
    esac
done
umask "$4"
shift 4
cd /
exec setpriv --reuid "$uid" --regid "$gid" --clear-groups "$@"
