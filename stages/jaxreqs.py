"""What Primus would otherwise install at launch, and the pins that AMD's image applies last."""

from rocm_jax_install.building.stage import Description, Stage
from rocm_jax_install.manifests.schema import WithPackages
from rocm_jax_install.stages.primus import Primus


class JaxRequirements(Stage[WithPackages]):
    """The primus stage reads the requirements file, as the checkout is its own."""

    name = table = "jaxreqs"
    schema = WithPackages
    summary = "What Primus needs at launch, and the release's late pins"
    explanation = (
        "Installs now the Python packages that Primus would fetch at every launch, and the versions that "
        "AMD's image applies last. Nothing is compiled."
    )
    needs = ("venv", "primus")
    optional_needs = ("primus",)

    def describe(self) -> Description:
        has_primus = "primus" in self.target.stages
        return Description({"requirements": Primus(self.target).spec.requirements} if has_primus else {})
