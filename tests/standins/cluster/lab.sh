#!/bin/bash
# Usage: lab.sh FOLDER HIDDEN...
# The first process of new network, mount, UTS and PID namespaces: a login node, with node1 to node4 on a bridge.
# Each node runs sshd. node3 sees nothing under the HIDDEN folders, and the others run slurmd.
# If FOLDER/machine exists, node1 and node2 have its GPUs.
set -eu
lab=$1
shift
cd "$lab"
PATH=$PATH:/usr/sbin:/sbin

hostname login
mount -t tmpfs tmpfs /run
mkdir -p /run/sshd /run/munge
printf '%s\n' '127.0.0.1 localhost' '10.77.0.9 login' 10.77.0.{1..4} | sed 's/^10.77.0.\([1-4]\)$/& node\1/' >hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip link add name switch type bridge
ip address add 10.77.0.9/24 dev switch
ip link set switch up

mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file munge.log --seed-file /run/munge/seed
# Unused, but slurmd would otherwise look for the host's cgroups and systemd.
if [[ $(slurmd -V) == *" 22."* ]]; then echo CgroupPlugin=cgroup/v1; else echo CgroupPlugin=disabled; fi >cgroup.conf
slurmctld -f "$lab/slurm.conf"

for number in 1 2 3 4; do
    node=node$number
    ip netns add "$node"
    ip link add name "to-$node" type veth peer name "fabric$number" netns "$node"
    ip link set "to-$node" master switch up
    ip -n "$node" address add "10.77.0.$number/24" dev "fabric$number"
    ip -n "$node" link set "fabric$number" up
    ip -n "$node" link set lo up
    machine=()
    if [ -e machine ] && ((number < 3)); then machine=("$(dirname "$0")/with_gpus.sh" "$lab/machine"); fi
    # shellcheck disable=SC2016 # the node's shell expands these
    ip netns exec "$node" unshare --uts "${machine[@]}" bash -ec '
        hostname "$0"
        if [ "$0" = node3 ]; then
            cd /
            for hidden in "${@:2}"; do [ ! -e "$hidden" ] || mount -t tmpfs tmpfs "$hidden"; done
        else
            slurmd -f "$1/slurm.conf" -N "$0"
        fi
        [ ! -e /usr/sbin/sshd ] || /usr/sbin/sshd -f "$1/sshd_config"' "$node" "$lab" "$@"
done

until [ "$(SLURM_CONF=$lab/slurm.conf sinfo --noheader --partition all --format '%D %t')" = "3 idle" ]; do sleep 0.1; done
touch ready
# Reaps orphans, until the tests close our stdin. All that is in the namespace ends with us.
cat
