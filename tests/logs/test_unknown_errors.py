import pytest

from rocm_jax_install.logs.explain import explain_lines

HEADER = "Traceback (most recent call last):"
SITE = "/opt/primus/venv/lib/python3.12/site-packages"
STEP = "completed step: 5, seconds: 1.0, loss: 2.0"


def frames(*paths):
    return [line for path in paths for line in (f'  File "{path}", line 7, in go', "    go()")]


@pytest.mark.parametrize("header", [[HEADER], []])
@pytest.mark.parametrize(
    ("paths", "component"),
    [
        (["run.py", f"{SITE}/optax/_src/update.py"], "optax"),
        (["run.py", f"{SITE}/grain/_src/pool.py", "/usr/lib/python3.12/queue.py"], "the data loader"),
        ([f"{SITE}/orbax/checkpoint/utils.py", f"{SITE}/etils/epath/gpath.py"], "Orbax or TensorStore"),
        ([f"{SITE}/jax/_src/pjit.py", "/home/me/model.py"], "model.py"),
    ],
)
def test_the_innermost_frames_name_the_component(header, paths, component):
    (finding,) = explain_lines([*header, *frames(*paths), "KeyError: 1"])
    assert (finding.id, finding.component) == ("unknown", component)


@pytest.mark.parametrize(
    ("line", "component"),
    [("omegaconf.errors.ConfigKeyError: Missing key a", "omegaconf"), ("git: error: bad object", "git")],
)
def test_a_line_alone_names_its_package_or_command(line, component):
    assert explain_lines([line])[0].component == component


def test_a_stack_that_was_only_printed_is_no_failure():
    stack = frames("run.py", "model.py")
    assert explain_lines([STEP, *stack]) == explain_lines([STEP, *stack, "Done"]) == []


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("TypeError: jit() got an unexpected keyword argument 'abstracted_axes'", "versions do not fit"),
        ("TypeError: add got incompatible shapes for broadcasting: (2,), (3,).", "shapes of arrays"),
        ("TypeError: lax.add requires arguments to have the same dtypes, got int32, float32.", "data type"),
        ("json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)", "cannot be parsed"),
        ("KeyError: 'mesh'", "The cause is unknown"),
    ],
)
def test_a_class_of_error_is_named_but_not_called_a_cause(error, words):
    (finding,) = explain_lines([HEADER, *frames(f"{SITE}/flax/nnx/module.py"), error])
    assert words in finding.title
    assert "Flax" in finding.title
    assert (finding.role, finding.traceback[-1]) == ("unknown", error)


def test_a_traceback_is_followed_behind_a_prefix_that_is_not_known():
    lines = [HEADER, *frames(f"{SITE}/optax/_src/update.py"), "KeyError: 1"]
    (finding,) = explain_lines([f"trainer.D1 <err> {line}" for line in lines])
    assert finding.component == "optax"


def test_a_message_of_several_lines_is_quoted_and_classed_whole():
    (finding,) = explain_lines(["error: Cannot read the lock file", "  Caused by: it does not exist"])
    assert "Caused by: it does not exist" in "\n".join([finding.evidence, *finding.traceback])


@pytest.mark.parametrize("ending", ["exit code 139", "exitcode: -11", "exited on signal 11"])
def test_a_signal_counts_the_same_by_number(ending):
    assert explain_lines([f"worker: {ending}"])[0].id == explain_lines(["Segmentation fault"])[0].id


def test_progress_at_the_end_outweighs_an_error_line_but_not_an_exception():
    assert explain_lines(["ERROR: no display", "epoch 2, loss: 1.25"]) == []
    assert explain_lines([HEADER, *frames("run.py"), "KeyError: 1", "epoch 2, loss: 1.25"])


def test_a_traceback_that_is_cut_short_yields_to_the_symptom_before_it():
    lines = ["INTERNAL: ncclGroupEnd() failed: unhandled cuda error", "Traceback (most recent call last):"]
    found = explain_lines([*lines, '  File "<stdin>", line 1, in <module>'])
    assert [each.id for each in found] == ["rccl-failed"]
