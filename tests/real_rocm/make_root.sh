#!/bin/bash
# Usage, as root: make_root.sh FOLDER
# Makes a Debian system in FOLDER that has the real ROCm 7.2 under /usr: 2.2 GB to fetch, and 7.6 GB on disk.
# RJI_TEST_ROCM_ROOT=FOLDER then lets the tests in this folder run.
set -euo pipefail
final=$1
root=$final.unfinished
[[ -d $final ]] && exit 0

rocm=(hipcc rocminfo libamdhip64-7 libhiprtc7 libhiprtc-builtins7 librocm-core1 librocprofiler-register-0 librccl1)
rocm+=(libhipblas3 libhipblaslt1 libhipsolver1 librocsolver0 libhipsparse4 libhipsparselt0 librocsparse1 libmiopen1)
others=(ca-certificates g++ git libnuma1 make)
# For RCCL's libfabric plugin, and for a cluster with a current Slurm.
extras=(autoconf automake libtool libfabric-dev libhwloc-dev iproute2 munge slurm-wlm-basic-plugins)
# Only unpacked: their set-up needs packages that sid cannot always install.
slurm=(slurm-client slurmctld slurmd)
# The plugin is linked against ROCm's profiler, which Debian does not package. Nothing here calls it.
empty=(libroctracer64.so.4 librocprofiler-sdk-{attach,rocpd,roctx}.so.1)
profiler=(assign_callback_thread configure_{buffer,callback}_tracing_service context_is_valid flush_buffer)
profiler+=(create_{buffer,callback_thread,context} force_configure get_{status_string,timestamp} {start,stop}_context)
profiler+=(iterate_callback_tracing_kind{s,_operations} query_available_agents)
profiler+=(query_callback_tracing_kind_{,operation_}name)

# shellcheck disable=SC2016 # apt fills this in
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | head -n 1)
rm -rf --one-file-system -- "$root"
mkdir -p -- "$root"
debootstrap --variant=minbase sid "$root" "$mirror"
echo "deb $mirror experimental main" >>"$root/etc/apt/sources.list"
cp /etc/hosts /etc/resolv.conf "$root/etc"

apt_get() {
    # A mirror may hold a snapshot that is past its date. Signatures are checked all the same.
    DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get -qq -o Acquire::Check-Valid-Until=false \
        -o Dpkg::Options::=--force-unsafe-io --no-install-recommends "$@"
}
apt_get update
apt_get install --target-release experimental "${rocm[@]}" "${others[@]}"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
apt_get install "${extras[@]}"
apt_get download "${slurm[@]}"
for package in "$root"/slurm*.deb; do dpkg-deb --fsys-tarfile "$package" | tar -xC "$root" --keep-directory-symlink; done
for name in slurmctld slurmd slurmstepd; do ln -s "$name-wlm" "$root/usr/sbin/$name"; done
apt_get clean

libraries=$root/usr/lib/x86_64-linux-gnu
compile_library() { gcc -shared -fPIC -xc - -o "$libraries/$1" -Wl,-soname,"$1"; }
printf 'int rocprofiler_%s(void) { return 1; }\n' "${profiler[@]}" | compile_library librocprofiler-sdk.so.1
for name in "${empty[@]}"; do compile_library "$name" </dev/null; done
# Debian gives this library another major version than AMD does.
ln -s librocm_smi64.so.7 "$libraries/librocm_smi64.so.1"
chroot "$root" ldconfig
mv -T -- "$root" "$final"
