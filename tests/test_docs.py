"""The README and the manual: their commands run, their links resolve, and the reference is current."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

from genbench.cli.main import main
from genbench.remote.stream import STREAM_VARIABLE
from genbench.report.codec import load_report
from genbench.report.metrics import compute_metrics
from genbench.workloads import WORKLOADS
from support.manual import PAGES, ROOT, anchors, blocks, code_spans, commands, local_links, words
from support.warm_workers import use_warm_workers

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")

MEASURING = "|".join([*WORKLOADS, "suite"])


def run(command):
    """As written. Commands that start workers run in this process, so that those start warm."""
    if re.match(rf"genbench ({MEASURING}|detect|verify|replay|resume)\b[^<>*$]*$", command):
        invoke(words(command)[1:])
    else:
        done = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        # The shell drops the exit code of a $(command).
        assert not re.search(r"^(Error|Traceback)", done.stderr, re.MULTILINE), done.stderr


def run_briefly(command):
    run(f"{command} --repeats 1" + " --no-ceilings" * (words(command)[1] != "serve"))


def dry_run(command):
    invoke([*(words(command)[1:] or ["suite", "quick"]), "--dry-run"])


def dry_run_pinned(command):
    dry_run(command[command.index("genbench") :])


def parse(command):
    parse_arguments(words(command)[1:])


def parse_in_image(command):
    """What follows the image's name is genbench's."""
    given = words(command)
    (at,) = [at for at, word in enumerate(given) if re.fullmatch(r"(\S+/)?genbench:\w+", word)]
    assert (ROOT / "docker" / f"Dockerfile.{given[at].rpartition(':')[2]}").exists()
    if "--entrypoint" not in given:
        parse_arguments(given[at + 1 :])


def find_make_targets(command):
    known = re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {word for word in words(command)[1:] if "=" not in word} <= set(" ".join(known).split())


def find_script(command):
    assert os.access(ROOT / words(command)[0], os.X_OK)


def check_syntax(command):
    subprocess.run(["bash", "-n", "-c", command], check=True)


# The first row that matches a command says what is done with it, and why it is not run. One that matches none fails.
TREATMENTS = [
    (r"genbench neuron-compile\b", parse, "it needs AWS's compiler"),
    (r"genbench docker\b", parse, "it needs a container engine: make test-engine"),
    (r"genbench kube (run|follow)\b", parse, "it needs a cluster: make test-kube"),
    (rf"genbench ({MEASURING}) .*--(dry-run|list)\b", run, None),
    (r"genbench( suite [a-z-]+( |$)|$)", dry_run, "a built-in suite takes minutes or hours, and most download"),
    (rf"genbench ({MEASURING}) .*--model (shape:[a-z]|\w\S*/)", dry_run, "a full-size shape, or a download"),
    (rf"genbench ({MEASURING})\b", run_briefly, None),
    (r'(eval "\$\(|\.venv/bin/)?genbench\b|mkdir ', run, None),
    (r"(docker|scripts/local-engine) run\b", parse_in_image, "it needs an engine and an image: make test-images"),
    (r"taskset -c \S+ genbench suite ", dry_run_pinned, "it is a built-in suite, on a core that may not be ours"),
    (r"make ", find_make_targets, "it installs, builds an image, or runs tests"),
    (r"scripts/", find_script, "it needs a card, a browser, or a quiet machine for minutes"),
    (r"rsync ", check_syntax, "it needs another machine"),
]


def treatment_of(command):
    for pattern, treatment, _ in TREATMENTS:
        if re.match(pattern, command):
            return treatment
    pytest.fail(f"no row of TREATMENTS takes: {command}")


def invoke(arguments, env=None):
    done = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def parse_arguments(arguments):
    """Through click, down to the last subcommand, and then whatever that passes on to genbench in an image."""
    command, context = main, None
    while isinstance(command, click.Group) and arguments:
        context = click.Context(command, parent=context, **command.context_settings)
        _, command, arguments = command.resolve_command(context, list(arguments))
    context = command.make_context(command.name, list(arguments), parent=context)
    if passed_on := context.params.get("arguments"):
        parse_arguments(passed_on)


@pytest.fixture(scope="module")
def workers():
    with pytest.MonkeyPatch.context() as monkeypatch:
        # `resume` would refuse its report if the checkout changed during the tests.
        monkeypatch.setenv("GENBENCH_REVISION", "docs")
        use_warm_workers(monkeypatch)
        yield


@pytest.fixture(scope="module")
def named_files(workers, tmp_path_factory):
    """All that the pages' commands name. The reports, but for the served one, are one real run's under each name."""
    from support.musicgen import save_musicgen
    from support.reports import machine
    from support.served_reports import served_case, server
    from support.tiny import save_checkpoint
    from support.training import write_ids

    folder = tmp_path_factory.mktemp("named")
    model = save_checkpoint(folder / "my-checkpoint", max_position_embeddings=1024, initializer_range=0.02)
    save_vocoder(folder / "my-vocoder")
    save_musicgen(folder / "my-musicgen")
    write_ids(folder / "tokens" / "train.bin", [token % 500 for token in range(20_000)])
    (folder / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hello"}]))
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Good day"}]
    (folder / "sharegpt.json").write_text(json.dumps([{"conversations": turns}]))
    with wave.open(str(folder / "speech.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 32)

    measure = ["text", "--model", str(model), "--engine", "generate,eager", "--repeats", "2", "--no-ceilings"]
    (folder / "pod.log").write_text(invoke(measure, env={STREAM_VARIABLE: "cpu"}).stderr)
    invoke(["collect", str(folder / "pod.log"), "--output", str(folder / "results")])
    (saved,) = (folder / "results").glob("*.json")
    for name in ("cpu", "gpu", "inf2", "results/second"):
        shutil.copy(saved, folder / f"{name}.json")
    # The gate passes no noisy run, so these two have equal repeats.
    steady = load_report(saved)
    for case in steady.cases:
        case.samples = case.samples[:1] * len(case.samples)
        case.metrics |= compute_metrics(case)
    for name in ("before", "after"):
        (folder / f"{name}.json").write_text(steady.model_dump_json())
    report = json.loads(saved.read_text())
    report["cases"][-1]["samples"].pop()
    (folder / "interrupted.json").write_text(json.dumps(report | {"status": "interrupted"}))
    (folder / "served").mkdir()
    (folder / "served" / "made-up.json").write_text(machine(served_case(server(), 4), price=1).model_dump_json())
    return folder


def save_vocoder(folder):
    import bigvgan

    from support.vocoders import TINY

    folder.mkdir()
    bigvgan.BigVGAN(bigvgan.AttrDict(TINY))._save_pretrained(folder)


@pytest.fixture
def scratch(named_files, tmp_path, monkeypatch):
    """A user's folder and shell, with no way to this machine's engine or cluster."""
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "work"))
    Path(".venv").symlink_to(sys.prefix)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-cluster"))


@pytest.mark.docs
@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_shell_commands(block, scratch):
    for command in commands(block.text):
        treatment = treatment_of(command)
        print(f"{treatment.__name__}: {command}")
        treatment(command)


@pytest.mark.docs
@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_examples(block, scratch):
    exec(compile(block.text, str(block), "exec"), {})


@pytest.mark.docs
@pytest.mark.parametrize("block", blocks("yaml", "json"), ids=str)
def test_data_is_well_formed_and_suites_give_a_plan(block, scratch):
    content = json.loads(block.text) if block.language == "json" else yaml.safe_load(block.text)
    if isinstance(content, dict) and content.keys() & {"runs", "defaults", "targets"}:
        Path(f"example.{block.language}").write_text(block.text)
        dry_run(f"genbench suite example.{block.language}")


def test_no_command_hides_in_another_kind_of_block():
    assert {block.language for block in blocks()} <= {"sh", "python", "yaml", "json", "text"}
    assert [str(block) for block in blocks("text") if re.search(r"^(\$ |genbench |make )", block.text, re.M)] == []


def test_every_workload_is_really_run():
    found = [command for block in blocks("sh") for command in commands(block.text)]
    assert {words(command)[1] for command in found if treatment_of(command) is run_briefly} >= set(WORKLOADS)


@pytest.mark.docs
def test_a_wrong_or_unknown_command_fails(scratch):
    for wrong in (
        "genbench show missing.json",
        'eval "$(genbench completion no-such-shell)"',
        "genbench text --model shape:llama-3.1-8b --batch-size many",
        "genbench docker run text --no-such-flag",
        "docker run --rm genbench:cpu no-such-command",
        "make no-such-target",
        "no-such-program",
    ):
        with pytest.raises((AssertionError, click.UsageError, pytest.fail.Exception)):
            treatment_of(wrong)(wrong)


def test_commands_are_split_as_the_shell_does():
    script = "a 'b # c' \\\n  d | e && f  # it's | all\n\n# g\nh \"i;j\" > k\n"
    assert commands(script) == ["a 'b # c' d", "e", "f", 'h "i;j" > k']
    assert words('h "i;j" > k') == ["h", "i;j"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_the_text_names_exists(page):
    """Inline code is a fragment, so it is not run: its subcommands, flags, make targets and files are looked up."""
    for span in code_spans(page):
        if span.startswith("genbench "):
            command, given = main, shlex.split(span)[1:]
            while isinstance(command, click.Group) and given and not given[0].startswith("-"):
                names = given.pop(0).split("|")
                assert set(names) <= set(command.commands), span
                command = command.commands[names[0]]
            flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
            assert set(re.findall(r"--[a-z-]+", " ".join(given))) <= flags, span
        elif re.fullmatch(r"make [a-z -]+", span):
            find_make_targets(span)
        elif re.fullmatch(r"[a-z_/]+/[a-z_]+\.(py|cpp)|(scripts|tests)/[a-z0-9_./-]+", span):
            assert (ROOT / span).exists() or (ROOT / "genbench" / span).exists(), span


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in local_links(page):
        name, _, anchor = link.partition("#")
        linked = (page.parent / name).resolve() if name else page
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in local_links(PAGES[0])}
    assert set(PAGES[1:]) <= listed


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/reference.py"


def test_pages_that_the_code_names_exist():
    sources = [ROOT / "CHANGELOG.md", ROOT / "pyproject.toml", *ROOT.glob("docker/*"), *ROOT.glob("scripts/*")]
    texts = [path.read_text() for path in [*sources, *ROOT.glob("genbench/**/*.py")] if path.is_file()]
    named = {link for text in texts for link in re.findall(r"\b(docs/\w+\.md)(?:#([\w-]+))?", text)}
    assert named
    for name, anchor in named:
        assert (ROOT / name).exists() and (not anchor or anchor in anchors(ROOT / name)), f"{name}#{anchor}"
