"""docs/families.md, and the sweep of architectures that it comes from."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from support.in_process import use_workers_in_process

BOTH_ENGINES = {"engine": "generate,eager", "batch_size": 1}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    use_workers_in_process(monkeypatch)
    return import_module


def test_the_page_is_current(script):
    """Which architectures run at all takes the sweep, so that much is read from the page."""
    families = script("families_page")
    saved = families.PAGE.read_text(encoding="utf-8")
    statuses = {
        name: {"tuned": "ok", "general": "ok"}.get(cpu, cpu)
        for names, cpu in re.findall(r"^\| (`.*`) \| ([a-z ]+) \|", saved, re.MULTILINE)
        for name in re.findall("`(.+?)`", names)
    }
    assert saved == families.page(statuses), "run scripts/check_architectures.py --write-page"


# Each once failed: on its positions, its cache, its inner towers, its tensors' names, or its shared keys and values.
@pytest.mark.parametrize("name", ["roberta", "blenderbot", "mllama", "git", "qianfan_ocr", "gemma4_text"])
def test_an_architecture_gives_the_saved_models_tokens_and_counts(script, tmp_path, name):
    result = script("check_architectures").check(name, tmp_path, BOTH_ENGINES)
    assert (result.status, result.reason, result.refusals) == ("ok", "", {})


@pytest.mark.parametrize(("name", "reason"), [("xlnet", "attends both ways"), ("gemma4_assistant", "only drafts")])
def test_one_that_would_give_wrong_tokens_is_refused(script, tmp_path, name, reason):
    result = script("check_architectures").check(name, tmp_path, BOTH_ENGINES)
    assert result.status == "unsupported"
    assert reason in result.reason


def test_the_sweep_notices_wrong_tokens_that_so_short_an_output_check_passes(script, tmp_path, monkeypatch):
    monkeypatch.setattr("genbench.models.quirks.mend_model", lambda model: None)
    result = script("check_architectures").check("roberta", tmp_path, BOTH_ENGINES)
    assert result.status == "wrong"
    assert "under the saved model" in result.reason
