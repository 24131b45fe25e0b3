#!/bin/sh
# The guide's pip and uv steps in its order, with PyPI in place of AMD's indexes and of the source builds.
# Usage: guide_python.sh PYTHON VENV FLOORS
set -eu
[ -d "$2" ] || "$1" -m venv "$2"
PATH=$2/bin:$PATH

pip install --upgrade pip
pip uninstall -y wheel
pip install cmake==3.31.6 ninja==1.11.1.3 wheel==0.45.1 packaging==25.0 setuptools==69.5.1 uv
pip install -U setuptools wheel uv
python -m uv pip install --resolution=lowest -r "$3"
python -m uv pip install --no-deps maxtext==0.2.3
pip uninstall -y tensorflow tensorflow-cpu
pip install --no-deps tensorflow-cpu==2.21.0
pip install jax==0.10.0 jaxlib==0.10.0 scipy==1.16
pip install pybind11==3.0.4 importlib-metadata==8.7.1 pydantic==2.13.4 flax==0.12.2
pip uninstall -y dataclasses dataclasses_json
pip install loguru wandb pre-commit
