#!/bin/sh
# Usage: unpack_installer.sh ARCHIVE VENV MINOR PYTHON...
# Makes a venv of the installer's packages. Some are compiled, so it needs the same minor version of Python.
set -eu
archive=$1 venv=$2 minor=$3
shift 3
for python do
    if [ "$("$python" -I -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$minor" ]; then
        "$python" -I -m venv --without-pip "$venv"
        tar --extract --no-same-owner --file "$archive" --directory "$venv"
        exec rm -- "$archive"
    fi
done
echo "the installer runs on Python $minor, and this node has none; start it with a Python that the nodes have" >&2
exit 3
