"""The stage for env.sh and installed.json. The assembler writes them; this says when they are stale."""

from rocm_jax_install.base import files
from rocm_jax_install.building.stage import Description, Stage
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.schema import Settings
from rocm_jax_install.state.prefix import Generation


class Manifest(Stage[Settings]):
    name = "manifest"
    summary = "env.sh and installed.json"
    explanation = (
        "Writes the script that activates the environment, and the record of what it holds. Every run "
        "includes it; name it alone to repair an edited env.sh or to apply a manifest's new variables."
    )

    def describe(self) -> Description:
        environment, choices = self.release.environment, self.target.choices
        paths = {name: ":".join(entries) for name, entries in environment.paths.items()}
        settings = {
            "release": self.release.name,
            "release file": choices.release or "(its own copy)",
            "targets": ";".join(self.target.arch),
            **({"chosen ROCm": choices.rocm} if choices.rocm else {}),
            "chosen TensorFlow": choices.tensorflow or "(the release's)",
            "Python's libraries": ":".join(choices.python_libraries),
            **{f"${name}": value for name, value in environment.defaults.items()},
            **{f"${name} (fixed)": value for name, value in environment.fixed.items()},
            **{f"${name} (path)": value for name, value in paths.items()},
            "other variables": files.key_of([environment.build_paths, environment.unset]),
        }
        return Description(settings)

    def check(self, generation: Generation, record: Installed) -> str | None:
        for path in (generation.env_script, generation.constraints_path):
            # Earlier releases recorded no digest of the constraints.
            digest = record.files.get(path.name)
            if digest and not (path.exists() and files.sha256_of(path) == digest):
                return f"{path.name} was changed"
        return None
