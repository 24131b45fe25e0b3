"""Where AMD publishes each release, and at which versions. Written apart from the shipped manifests."""

from dataclasses import dataclass, replace

DEFAULT_INDEX = "https://index/simple/"
MULTI = "https://repo.amd.com/rocm/whl-multi-arch/"
STABLE_CORE = "https://stable.repo.amd.com/rocm/core/whl-next/"
STABLE_JAX = "https://stable.repo.amd.com/rocm/jax/whl-next/"
STABLE_TE = "https://stable.repo.amd.com/rocm/transformer_engine/whl-next/"
NIGHTLY_CORE = "https://nightly.repo.amd.com/rocm/core/whl-next/"
NIGHTLY_JAX = "https://nightly.repo.amd.com/rocm/jax/whl-next/"
STAGING_TE = "https://rocm.frameworks-nightlies.amd.com/whl-staging/device-all/"
NIGHTLY_TE = "https://rocm.frameworks-nightlies.amd.com/whl-multi-arch-staging/"
DEV_TE = "https://rocm.frameworks-devreleases.amd.com/whl-multi-arch-staging/"

INDEXES_WITH_DIGESTS = (DEFAULT_INDEX, STABLE_CORE, STABLE_JAX, STABLE_TE, NIGHTLY_TE)
INDEXES = (*INDEXES_WITH_DIGESTS, MULTI, NIGHTLY_CORE, NIGHTLY_JAX, STAGING_TE, DEV_TE)
NIGHTLY_INDEXES = (NIGHTLY_CORE, NIGHTLY_JAX, STAGING_TE, NIGHTLY_TE)


@dataclass(frozen=True)
class Release:
    name: str
    rocm: str
    rocm_index: str | None  # None: ROCm comes as a tarball.
    jax: str
    plugin: str
    plugin_index: str
    te: str
    te_index: str
    te_core_index: str
    te_source: str
    flax: str
    tensorflow_is_optional: bool = False
    # Each of these is true for one release, so that both sides of every branch are met.
    needs_plugin_names_fix: bool = False
    te_extension_is_wheel: bool = False
    te_has_meta_package: bool = False
    te_forgets_rocm10: bool = False
    comgr_is_copied: bool = False

    @property
    def major(self):
        return self.rocm.split(".")[0]


V5 = Release(
    name="v26.5",
    rocm="7.14.0",
    rocm_index=None,
    jax="0.10.0",
    plugin="0.10.0+rocm7.14.0",
    plugin_index=MULTI,
    te="2.15.0.dev0+rocm7.15.0a20260707.72d01a0",
    te_index=STAGING_TE,
    te_core_index=STAGING_TE,
    te_source="2.12.0.dev0",
    flax="0.12.2",
)
V6 = Release(
    name="v26.6",
    rocm="7.14.0",
    rocm_index=MULTI,
    jax="0.11.0",
    plugin="0.11.0.post1",
    plugin_index=DEFAULT_INDEX,
    te="2.17.0+rocm7.14.0.50a84ad",
    te_index=DEV_TE,
    te_core_index=DEV_TE,
    te_source="2.17.0",
    flax="0.12.8",
    te_extension_is_wheel=True,
)
V7 = Release(
    name="v26.7",
    rocm="10.0.0",
    rocm_index=STABLE_CORE,
    jax="0.11.0",
    plugin="0.11.0+rocm10.0.0",
    plugin_index=STABLE_JAX,
    te="2.17.0+rocm10.0.0",
    te_index=DEV_TE,
    te_core_index=STABLE_TE,
    te_source="2.17.0",
    flax="0.12.8",
    needs_plugin_names_fix=True,
    te_has_meta_package=True,
)


def nightly(name, rocm, jax, te, flax):
    return Release(
        name=name,
        rocm=rocm,
        rocm_index=NIGHTLY_CORE,
        jax=jax,
        plugin=f"{jax}+rocm{rocm}",
        plugin_index=NIGHTLY_JAX,
        te=te,
        te_index=NIGHTLY_TE,
        te_core_index=NIGHTLY_TE,
        te_source=te.split("+")[0],
        flax=flax,
        tensorflow_is_optional=True,
    )


V8 = nightly("v26.8", "10.2.0a20260923", "0.11.1", "2.18.0.dev0+rocm10.2.0a20260929.03afd8f", "0.12.9")
V9 = nightly("v26.9", "10.3.0a20261026", "0.12.0", "2.19.0.dev0+rocm10.2.0a20261002.bfe94fb", "0.12.10")
V10 = nightly("v26.10", "10.3.0a20261109", "0.12.0", "2.21.0.dev0+rocm10.3.0a20261109.4c7ed18", "0.12.10")

# The plugins on PyPI for ROCm 7.2 and 10.1. That for 7.14 is v26.6's.
ON_A_SITES_ROCM = (
    replace(V5, plugin="0.10.0", plugin_index=DEFAULT_INDEX),
    replace(V9, plugin="0.12.0", plugin_index=DEFAULT_INDEX),
)

RELEASES = (V5, V6, V7, replace(V8, te_forgets_rocm10=True), replace(V9, comgr_is_copied=True), V10)
