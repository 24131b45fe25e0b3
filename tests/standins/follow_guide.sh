#!/bin/bash
# Installs a release from the stand-ins by AMD's own steps, with none of this project's code.
# The caller sets SITE (the server) and the release's versions and indexes.
set -eux
base=$PWD
export PIP_CONFIG_FILE=/dev/null PIP_INDEX_URL=$SITE/index/simple/ PIP_NO_COMPILE=0 PIP_DISABLE_PIP_VERSION_CHECK=1
export UV_NO_CONFIG=1 UV_DEFAULT_INDEX=$PIP_INDEX_URL
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.$SITE/.insteadOf" GIT_CONFIG_VALUE_0=https://
download() { python -c 'import sys, urllib.request as r; r.urlretrieve(*sys.argv[1:])' "$SITE/$1" "$2"; }

"$UV" venv --python "$PYTHON" venv
export VIRTUAL_ENV=$base/venv PATH=$base/venv/bin:$PATH
"$UV" pip install pip cmake==3.31.6 ninja==1.11.1.3 wheel==0.45.1 packaging==25.0 setuptools==69.5.1

if [ -z "$ROCM_INDEX" ]; then
    export ROCM_PATH=$base/rocm LD_LIBRARY_PATH=$base/rocm/lib
    download "repo.amd.com/rocm/tarball-multi-arch/therock-dist-linux-multiarch-$ROCM.tar.gz" rocm.tar.gz
    mkdir rocm
    tar -xzf rocm.tar.gz -C rocm
else
    pip install --index-url "$ROCM_INDEX" --pre "rocm[libraries,devel,device-gfx942]==$ROCM" rocm-bootstrap
    rocm-sdk init
    ROCM_PATH=$(rocm-sdk path --root)
    test "$ROCM_PATH/lib/libamdhip64.so" -ef "$ROCM_PATH/../_rocm_sdk_core/lib/libamdhip64.so.7"
fi
export ROCM_PATH HIP_PLATFORM=amd HIP_DEVICE_LIB_PATH=$ROCM_PATH/lib/llvm/amdgcn/bitcode
export PATH=$ROCM_PATH/bin:$PATH
test -f "$ROCM_PATH/.kpack/blas_lib_gfx942.kpack"
hipcc --version

git clone --branch "release/$RELEASE" https://github.com/ROCm/maxtext.git
lists=maxtext/src/dependencies
"$UV" pip install --resolution=lowest -r "$lists/requirements/generated_requirements/tpu-requirements.txt"
if [ -f "$lists/extra_deps/tf_requirements.txt" ]; then "$UV" pip install -r "$lists/extra_deps/tf_requirements.txt"; fi
sed "s|https://|$SITE/|" "$lists"/extra_deps/*_github_deps.txt | "$UV" pip install --no-deps -r - -e maxtext

download github.com/bazelbuild/bazelisk/releases/download/v1.25.0/bazelisk-linux-amd64 bazel
chmod +x bazel
mkdir distdir
download "github.com/llvm/llvm-project/archive/$LLVM_COMMIT.tar.gz" "distdir/$LLVM_COMMIT.tar.gz"
git clone --depth 1 --branch upstream-v2.21.0 https://github.com/ROCm/tensorflow-upstream.git
(
    cd tensorflow-upstream
    export BAZELISK_HOME=$base/bazelisk
    ../bazel --output_user_root="$base/bazel-root" build //tensorflow/tools/pip_package:wheel \
        --repo_env=WHEEL_NAME=tensorflow_cpu --repo_env=HERMETIC_PYTHON_VERSION=3.12 --distdir="$base/distdir"
    "$UV" pip uninstall tensorflow
    "$UV" pip install --no-deps bazel-bin/tensorflow/tools/pip_package/wheel_house/*.whl
    ../bazel --output_user_root="$base/bazel-root" shutdown
    chmod -R u+w "$base/bazel-root"
)

"$UV" pip install "jax==$JAX" "jaxlib==$JAX" scipy==1.16 \
    pybind11==3.0.4 importlib-metadata==8.7.1 pydantic==2.13.4 "flax==$FLAX"
pip install --index-url "$PLUGIN_INDEX" --pre "jax_rocm${MAJOR}_plugin==$PLUGIN"
pip install --index-url "$TE_CORE_INDEX" --pre "transformer_engine_rocm$MAJOR==$TE"
pip install --index-url "$TE_INDEX" --pre --no-build-isolation "transformer_engine_rocm_jax==$TE"

git clone --filter=blob:none --sparse https://github.com/ROCm/rocm-systems.git
(
    cd rocm-systems
    git sparse-checkout set projects/rccl
    git checkout "$RCCL_COMMIT"
    cd projects/rccl
    ./install.sh --prefix build/ --amdgpu_targets="gfx942;gfx950"
    cp -P --remove-destination build/release/librccl* "$ROCM_PATH/lib/"
)

git clone --branch "release/$RELEASE" https://github.com/AMD-AGI/Primus.git
git -C Primus submodule update --init third_party/maxtext
"$UV" pip install -r Primus/requirements-jax.txt
ROCM_HOME=$ROCM_PATH Primus/primus-cli direct -- train pretrain
