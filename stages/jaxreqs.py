"""What Primus would otherwise install at launch, and the pins that AMD's image applies last."""

from rocm_jax_install.building.stage import Stage


class JaxRequirements(Stage):
    """The primus stage reads the requirements file, as the checkout is its own."""

    name = "jaxreqs"
    summary = "What Primus needs at launch, and the release's late pins"
    needs = ("venv", "primus")
    optional_needs = ("primus",)
    part = "jaxreqs"

    def settings(self) -> dict[str, str]:
        primus = self.release.primus
        file = {"requirements": primus.requirements} if primus and "primus" in self.target.stages else {}
        return {**file, **super().settings()}
