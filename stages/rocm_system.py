"""The `rocm` stage on a site's ROCm: links to it in AMD's layout, and what its build lacks."""

from pathlib import Path
from typing import Literal

from rocm_jax_install.building.target import Target
from rocm_jax_install.host.site_rocm import SiteRocm
from rocm_jax_install.manifests.record import Installed

GemmFallback = Literal["rocBLAS", "Triton"]
# AMD's flag, and the one that lets XLA use the fallback.
_FLAGS = {
    "rocBLAS": ("--xla_gpu_enable_cublaslt=True", "--xla_gpu_enable_cublaslt=False"),
    "Triton": ("--xla_gpu_enable_triton_gemm=False", "--xla_gpu_enable_triton_gemm=True"),
}


def places(site: SiteRocm) -> list[str]:
    return list(site.in_amds_layout())


def link(site: SiteRocm, folder: Path) -> None:
    """Only links are made, and only under `folder`."""
    for place, path in site.in_amds_layout().items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).symlink_to(path)
    if site.is_shared:
        # AMD's build scripts read the version here.
        (folder / ".info").mkdir()
        (folder / ".info/version").write_text(f"{site.version}\n")


def variables(site: SiteRocm, target: Target, fallback: GemmFallback) -> dict[str, str]:
    """AMD's XLA_FLAGS send every GEMM to hipBLASLt. One that it cannot do would end the job."""
    flags = target.release.environment.defaults.get("XLA_FLAGS", "")
    lacks_kernels = bool(site.lacks_kernels("hipblaslt", target.arch))
    # XLA gives hipBLASLt none of attention's GEMMs on gfx90a, and finds its own way only to rocBLAS.
    if lacks_kernels or ("gfx90a" in target.arch and fallback == "Triton"):
        amds, ours = _FLAGS[fallback]
        return {"XLA_FLAGS": flags.replace(amds, ours)} if amds in flags else {}
    return {}


def required_flags(record: Installed) -> list[str]:
    """Those of a generation's XLA_FLAGS that `variables` chose, and without which its GEMMs fail."""
    flags = record.variables.get("XLA_FLAGS", "").split() if record.choices.rocm else []
    return [ours for _, ours in _FLAGS.values() if ours in flags]


def note(site: SiteRocm, target: Target, fallback: GemmFallback) -> str:
    sentences = [f"the site's own, in {site.root}, which is only read"]
    if lacking := site.lacks_kernels("hipblaslt", target.arch):
        sentences.append(
            f"Its hipBLASLt has no kernels for {', '.join(lacking)}, so XLA is set to use {fallback}, and "
            "fp8 cannot be used there"
        )
    if lacking := site.lacks_kernels("rocblas", target.arch):
        sentences.append(f"Its rocBLAS has no kernels for {', '.join(lacking)}: expect GEMMs to fail there")
    return ". ".join(sentences)
