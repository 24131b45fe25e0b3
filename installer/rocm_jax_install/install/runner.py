"""An install, from top to bottom."""

from collections.abc import Mapping

from rocm_jax_install.install import forecast_output, site_checks, timings, transaction
from rocm_jax_install.install.before_lock import InstallResult, make_plan, nothing_to_do, preflight
from rocm_jax_install.install.bundle import Bundle
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request


def install(
    request: Request, environ: Mapping[str, str], bundle: Bundle | None = None, plan: Plan | None = None
) -> InstallResult:
    """Make the requested environment the active one. If anything fails, the active one stays as it was."""
    plan = plan or make_plan(request, environ, bundle)
    if result := nothing_to_do(request, plan, environ):
        return result
    shown = forecast_output.announce(request, plan, environ)
    preflight(request, plan, environ, from_bundle=bundle is not None)

    with transaction.begin(request, plan, environ, bundle) as run:
        plan = run.look_up()
        if run.active_is_enough(plan):
            return run.keep_active()
        expected = forecast_output.announce(request, plan, environ, earlier=shown)
        with run.new_generation() as generation:
            with timings.recording_compiles(expected):
                record = run.assemble(plan, generation)
            if run.gained_nothing(plan, record):
                return run.keep_active()
            with site_checks.explained(plan.target, generation):
                record = run.verify(generation, record)
            result = run.switch_to(generation, record)
        timings.record_steps(expected, result.seconds)
        return result
