"""What the installer asks the probe to check."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cluster:
    coordinator: str
    processes: int
    rank: int
    timeout: float


@dataclass(frozen=True)
class Target:
    """A kind of GPU to compile for."""

    arch: str
    compute_units: int
    memory_gib: int


@dataclass(frozen=True)
class Spec:
    path: Path
    platform: str
    compute: bool
    # False once each device has been checked, and only the links between them are left.
    kernels: bool
    devices: int | None
    arch: tuple[str, ...]
    compile_for: tuple[Target, ...]
    # The architectures that have no fp8, or whose ROCm has no kernels for it.
    without_fp8: tuple[str, ...]
    imports: tuple[str, ...]
    imports_at_once: int
    # The checks of a site's own stages.
    commands: dict[str, list[str]]
    tensorflow_from_source: bool
    rocm_roots: tuple[Path, ...]
    rccl: Path | None
    transformer_engine: bool
    train: bool
    distributed: Cluster | None

    @property
    def on_gpu(self) -> bool:
        return self.platform != "cpu"

    @property
    def jax_platforms(self) -> str:
        """The value of JAX_PLATFORMS under which JAX refuses to start on another backend."""
        return f"{self.platform},cpu" if self.on_gpu else "cpu"


def read_spec(path: Path) -> Spec:
    keys = json.loads(path.read_bytes())
    return Spec(
        path=path.resolve(),
        platform=keys["platform"],
        compute=keys["compute"],
        kernels=keys.get("kernels", True),
        devices=keys.get("devices"),
        arch=tuple(keys.get("arch", ())),
        compile_for=tuple(Target(**each) for each in keys.get("compile_for", ())),
        without_fp8=tuple(keys.get("without_fp8", ())),
        imports=tuple(keys.get("imports", ())),
        imports_at_once=keys.get("imports_at_once", 1),
        commands=keys.get("commands", {}) if keys.get("kernels", True) else {},
        tensorflow_from_source=keys.get("tensorflow_from_source", False),
        rocm_roots=tuple(Path(root).resolve() for root in keys.get("rocm_roots", ())),
        rccl=Path(keys["rccl"]) if keys.get("rccl") else None,
        transformer_engine=keys.get("transformer_engine", False),
        train=keys.get("train", False),
        distributed=Cluster(**keys["distributed"]) if keys.get("distributed") else None,
    )
