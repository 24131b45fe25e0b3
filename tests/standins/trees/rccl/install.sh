#!/bin/bash
set -eu
die() { echo "$*" >&2; exit 1; }

original=("$@")
parsed=$(getopt --name "$0" --options fij:l \
    --longoptions amdgpu_targets:,fast,install,jobs:,local_gpu_only,no_clean,prefix:,verbose -- "$@") ||
    die "getopt invocation failed; could not parse the command line"
eval set -- "$parsed"
targets="" local_only=false clean=true prefix=""
while true; do
    case $1 in
    --amdgpu_targets) targets=$2; shift ;;
    -j | --jobs) [[ $2 =~ ^[1-9][0-9]*$ ]] || die "make: the '-j' option requires a positive integer"; shift ;;
    -l | --local_gpu_only | -f | --fast) local_only=true ;;
    -i | --install) prefix=${prefix:-/opt/rocm} ;;
    --no_clean) clean=false ;;
    --prefix) prefix=$2; shift ;;
    --) break ;;
    esac
    shift
done

[ -f CMakeLists.txt ] || die "CMake Error: The source directory does not appear to contain CMakeLists.txt."
rocm=${ROCM_PATH:-/opt/rocm}
[ -f "$rocm/.info/version" ] || die "CMake Error: cannot read $rocm/.info/version"
for tool in cmake make python3 perl git gzip hipconfig; do
    command -v "$tool" >/dev/null || die "$tool: command not found"
done
# Without ROCm's CMake files on its search path, the real one downloads rocm-cmake's newest from GitHub.
[[ :${CMAKE_PREFIX_PATH:-}: == *":$rocm/lib/cmake:"* || :$PATH: == *":$rocm/bin:"* ]] ||
    die "CMake Error: downloading rocm-cmake failed"
for compiler in "${CC:-amdclang}" "${CXX:-amdclang++}"; do
    [[ $compiler =~ clang|hipcc ]] || die "CMake Error: RCCL can be built only with hipcc or amdclang++"
done
[[ $targets =~ ^gfx[0-9a-f]+(\;gfx[0-9a-f]+)*$ ]] || die "clang++: error: invalid target ID '$targets'"
origin="rebuilt $targets"
if $local_only; then origin+=" (local variants only)"; fi

if $clean; then rm -rf build/release; fi
python3 standin_build.py rccl build/release build/release/librccl.so.1.0 "$0" "${original[@]}"
cd build/release
"${CXX:-$rocm/bin/amdclang++}" -x c -shared -fPIC ../../rccl.c -o librccl.so.1.0 -DORIGIN="\"$origin\"" \
    -I"$rocm/include" -L"$rocm/lib" -lamdhip64 -Wl,-soname,librccl.so.1 \
    -Wl,--enable-new-dtags,-rpath,"$PWD:$rocm/lib"
ln -sf librccl.so.1.0 librccl.so.1
ln -sf librccl.so.1 librccl.so
if [ -n "$prefix" ]; then
    [ "$prefix" != /opt/rocm ] || die "CMake Error: cannot create /opt/rocm/lib: Permission denied"
    mkdir -p "$prefix/lib"
    cp -P librccl.so* "$prefix/lib"
fi
