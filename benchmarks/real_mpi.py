"""Builds the ucx and openmpi stages from real sources, moves the prefix, and runs two ranks over UCX.

Usage: benchmarks/run real_mpi UCX.tar.gz OPENMPI.tar.gz     (release tarballs, with ./configure in them)

ROCm is the stand-in, so UCX builds without its ROCm transports.
"""

import sys
import tempfile
from pathlib import Path

from sites import Site
from standins import Server, World

PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
int main(void) {
    int rank, size, sum;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&(int){rank + 1}, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d: sum %d\n", rank, size, sum);
    return MPI_Finalize();
}
"""
# Shared memory only. OpenMPI would not choose UCX by itself without an RDMA card.
RUN = """cd "$1" && mpicc sum.c -o sum && UCX_TLS=sm,self mpirun --allow-run-as-root --oversubscribe -np 2 \
    --mca oob_tcp_if_include lo --mca btl self --mca pml ucx \
    --mca pml_ucx_tls any --mca pml_ucx_devices any ./sum"""

folder = Path(tempfile.mkdtemp(prefix="rji-mpi-"))
print(f"Working in {folder}", flush=True)
world = World.build(folder / "world")
with Server(world) as server, Site(world, server, folder / "site") as site:
    archives = zip(("ucx", "openmpi"), sys.argv[1:], strict=True)
    manifest = site.manifest(
        extra="\n".join(f'{name}.archive.url = "{Path(path).resolve().as_uri()}"' for name, path in archives)
    )
    print(site.install("openmpi", release=manifest).stderr)
    site.prefix = site.prefix.rename(site.folder / "moved")
    site.install("venv", "--offline")
    (folder / "sum.c").write_text(PROGRAM)
    print(site.shell("ucx_info -v | head -n 1; mpirun --version | head -n 1"))
    output = site.shell(RUN, folder)
print(output)
assert sorted(output.splitlines()) == ["rank 0 of 2: sum 3", "rank 1 of 2: sum 3"]
