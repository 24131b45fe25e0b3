"""Seeded properties of what we parse. Manifests and env.sh have theirs beside their other tests."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.utils import canonicalize_name

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import redact
from rocm_jax_install.fetching import git, mirrors
from rocm_jax_install.host import gpus
from rocm_jax_install.python.requirements import as_floors

SUPPORTED = ["gfx942", "gfx950"]
SPELLINGS = {
    "gfx942": "gfx942",
    "mi300x": "gfx942",
    "mi325x": "gfx942",
    "gfx950": "gfx950",
    "mi355x": "gfx950",
}


@given(
    words=st.lists(
        st.tuples(
            st.sampled_from(list(SPELLINGS)),
            st.sampled_from([str.lower, str.upper, str.title]),
            st.sampled_from(["", ":xnack-", ":sramecc+:xnack-"]),
            st.sampled_from([",", ";", " ", ", ", "\r\n", "\t"]),
        ),
        min_size=1,
    )
)
def test_any_spelling_of_targets_gives_the_same_sorted_set(words):
    text = "".join(case(word) + features + separator for word, case, features, separator in words)
    assert gpus.parse_targets(text, SUPPORTED, "--arch") == sorted({SPELLINGS[word[0]] for word in words})


@given(st.text())
def test_other_text_is_never_taken_for_a_target(text):
    with pytest.raises(BadInput, match="--arch"):
        gpus.parse_targets(f"{text} x", SUPPORTED, "--arch")


@given(
    version=st.tuples(st.integers(1, 12), st.integers(0, 15), st.integers(0, 15)),
    units=st.integers(1, 400),
    noise=st.lists(st.text().filter(lambda line: "simd" not in line and "gfx" not in line), max_size=4),
    newline=st.sampled_from(["\n", "\r\n", " \n"]),
    chance=st.randoms(use_true_random=False),
)
def test_a_kfd_file_gives_its_gpu_in_any_order_among_any_noise(
    tmp_path, version, units, noise, newline, chance
):
    major, minor, step = version
    lines = [
        f"gfx_target_version {major * 10000 + minor * 100 + step}",
        f"simd_count {units * 4}",
        "simd_per_cu 4",
        *noise,
    ]
    chance.shuffle(lines)
    node = tmp_path / gpus.TOPOLOGY / "10"
    node.mkdir(parents=True, exist_ok=True)
    (node / "properties").write_bytes(newline.join(lines).encode())
    (gpu,) = gpus.from_kfd(tmp_path)
    assert (gpu.arch, gpu.compute_units) == (f"gfx{major}{minor:x}{step:x}", units)


@given(
    floors=st.dictionaries(
        st.from_regex(r"[a-z][a-z0-9]{0,5}(-[a-z]{1,4})?", fullmatch=True),
        st.from_regex(r"[1-9][0-9]?(\.[0-9]){1,3}(\.post0)?", fullmatch=True),
    ),
    form=st.sampled_from(
        ["{}>={}", "{} >= {}  # why", "{}[x]>={},<999", "{}=={}", "{}>={} ; sys_platform == 'linux'"]
    ),
    newline=st.sampled_from(["\n", "\r\n", "\n\n# comment\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_every_floor_is_found_and_no_bound_is_left(floors, form, newline, bom):
    lines = [form.format(name.upper().replace("-", "_"), version) for name, version in floors.items()]
    wanted = as_floors(
        bom + newline.join([*lines, "on-windows0>=1; sys_platform == 'win32'"]), "file", "3.12"
    )
    assert wanted.floors == floors
    assert [canonicalize_name(line.removesuffix("[x]")) for line in wanted.requirements] == list(floors)


PATH = st.text("ab/", max_size=5)


@settings(max_examples=60)
@given(path=PATH, rules=st.dictionaries(PATH.map("https://h/{}".format), st.integers(0, 10**6), max_size=4))
def test_downloads_and_git_rewrite_a_url_alike(path, rules):
    url = f"https://h/{path}"
    rules = mirrors.normalised({source: f"http://m/{number}" for source, number in rules.items()})
    env = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1", **git.configuration(rules, 30)}
    by_git = subprocess.check_output(
        ["git", "ls-remote", "--get-url", url], env=env, cwd="/", text=True
    ).strip()
    assert mirrors.rewrite(url, rules) == by_git
    assert (by_git == url) == (not any(url.startswith(source) for source in rules))


def test_a_hub_token_is_masked_and_a_name_that_starts_alike_is_not():
    assert (
        redact("hf_" + "aB3" * 11 + " in hf_data_processing_test.py") == "*** in hf_data_processing_test.py"
    )
