"""A venv's files are hard links into uv's cache, so an edit in place must not outlive its generation."""

import pytest


@pytest.mark.parametrize("edit", [str.swapcase, lambda text: text + "EDITED = 1\n"])
def test_an_edit_is_audited_and_stays_out_of_the_next_generation(site, edit):
    site.install("jax", "--no-verify", release=site.cpu_manifest())
    clean = site.run("audit", "--json").json
    assert clean["findings"] == []
    assert {each["name"]: each["installed"] for each in clean["packages"]} == site.versions()

    edited = site.site_packages / "jax/__init__.py"
    original = edited.read_text()
    edited.write_text(edit(original))
    (finding,) = site.run("audit", "--json", expect=1).json["findings"]
    assert finding["evidence"] == ["jax/__init__.py was modified"]

    # Saved without a change.
    (site.site_packages / "jaxlib/__init__.py").touch()
    manifest = site.cpu_manifest()
    manifest.write_text(manifest.read_text() + '[environment.defaults]\nSITE = "1"\n')
    said = site.install("jax", "--no-verify", "--offline").stderr
    assert "not taken into the new generation: jax/__init__.py" in said and "jaxlib/" not in said
    assert (site.site_packages / "jax/__init__.py").read_text() == original
    assert edited.read_text() == edit(original)
    site.run("audit", "--deep")
