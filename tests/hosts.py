"""Pythons that report another host's C and C++ libraries, as they would on that host."""

import subprocess

from sites import python312

_CONFSTR = """
#include <stdio.h>
#include <unistd.h>
size_t confstr(int name, char *out, size_t size) {
    return name == _CS_GNU_LIBC_VERSION ? snprintf(out, size, "glibc %s", VERSION) + 1 : 0;
}
"""


def python_on(folder, glibc, glibcxx="3.4.32"):
    """A wrapper for --python or PRIMUS_PYTHON."""
    folder = folder / f"host-{glibc}-{glibcxx}"
    folder.mkdir()
    (folder / "versions").write_text(f"GLIBCXX_{glibcxx} {{ global: *; }};")
    compile_c = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o"]
    subprocess.run(
        [*compile_c, folder / "libc-says.so", f'-DVERSION="{glibc}"'], input=_CONFSTR, text=True, check=True
    )
    script = f"-Wl,--version-script={folder}/versions"
    subprocess.run([*compile_c, folder / "libstdc++.so.6", script], input="int x;", text=True, check=True)
    wrapper = folder / "python"
    wrapper.write_text(
        f'#!/bin/sh\nLD_PRELOAD={folder}/libc-says.so LD_LIBRARY_PATH={folder} exec {python312()} "$@"\n'
    )
    wrapper.chmod(0o755)
    return wrapper
