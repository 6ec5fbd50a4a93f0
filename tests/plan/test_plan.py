import pytest
from hypothesis import given
from hypothesis import strategies as st

from genbench.core import values
from genbench.core.errors import BadInput
from genbench.core.plan import ModelRef
from genbench.core.shapes import parse_shape
from genbench.plan.sweep import check_model
from genbench.workloads import WORKLOADS
from genbench.workloads.text.prompt_files import read_prompt_file
from support.running import plan

SHAPE = "shape:2x2x64"


def lengths(built):
    return [(case.work.prompt_tokens, case.work.new_tokens) for case in built.cases]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("128,512", [128, 512]),
        ("512..2048+512", [512, 1024, 1536, 2048]),
        ("1..128x2", [1, 2, 4, 8, 16, 32, 64, 128]),
        ("1..10X3", [1, 3, 9]),
        ("1..3, 2 ,8", [1, 2, 3, 8]),
        ("1,MAX", [1, "max"]),
    ],
)
def test_lists_and_ranges(text, expected):
    assert [case.work.batch_size for case in plan(model=SHAPE, batch_size=text).cases] == expected


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("0", "from 1 to"),
        ("-4", "from 1 to"),
        ("8..2+1", "backwards"),
        ("1..8+0", "never advances"),
        ("1..8x1", "never advances"),
        ("0..8x2", "from 1 to"),
        ("1..", "not a number or a range"),
        ("1,,2", "not a number or a range"),
        ("2,048", "Write 2048"),
        ("1.5", "not a number or a range"),
        ("1..1000000000+1", "at most 10,000"),
    ],
)
def test_broken_ranges_name_the_remedy(text, phrase):
    with pytest.raises(BadInput, match=phrase):
        plan(model=SHAPE, new_tokens=text)


@given(st.text(alphabet="0123456789.+xX, -e²", max_size=24))
def test_any_range_text_gives_rising_positive_numbers_or_a_refusal(text):
    try:
        numbers = values.number_or_range(text)
    except BadInput as refusal:
        assert str(refusal).endswith(".")
    else:
        assert numbers == sorted(set(numbers)) and numbers[0] >= 1


def test_defaults_are_the_contract():
    built = plan(model=SHAPE)
    (case,) = built.cases
    settings = built.settings
    assert (case.work.prompt_tokens, case.work.new_tokens, case.work.batch_size, case.work.seed) == (128, 64, 1, 0)
    assert (settings.warmup, settings.iterations, settings.repeats, settings.timeout_s) == (1, 3, 3, 1800)
    assert (case.variant.engine, case.variant.dtype, settings.target) == ("auto", "auto", "auto")


def test_a_sweep_is_the_product_and_ids_are_stable():
    sweep = {"prompt_tokens": "8,16", "new_tokens": "2,4", "engine": "generate,eager", "quantize": "none,bnb-nf4"}
    ids = [case.id for case in plan(model=[SHAPE, "owner/name@v1"], batch_size="1,2", **sweep).cases]
    assert len(set(ids)) == 64
    alone = plan(model=SHAPE, prompt_tokens=8, new_tokens=2, engine="generate", quantize="none")
    assert alone.cases[0].id == ids[0]


def test_too_many_cases_are_refused_before_they_are_made():
    with pytest.raises(BadInput, match="limit is 10,000"):
        plan(model=SHAPE, prompt_tokens="1..5000", new_tokens="1..5000", batch_size="1..5000")


def test_inc_length():
    assert lengths(plan(model=SHAPE, inc_length=64, max_length=256)) == [(64, 64), (128, 64), (192, 64)]
    assert lengths(plan(model=SHAPE, inc_length=64, max_length=200)) == [(64, 64), (128, 64)]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"inc_length": 64}, "go together"),
        ({"inc_length": 64, "max_length": 100}, "at least 128"),
        ({"inc_length": 8, "max_length": 64, "new_tokens": 4}, "Drop one"),
        ({"engine": "compield"}, "Did you mean compiled"),
        ({"timeout": "soon"}, "such as 90"),
        ({"timeout": "0"}, "above zero"),
        ({"name": "\udcff"}, "not valid UTF-8"),
        ({"chat": "~nobody-at-all/chat.json"}, "cannot read"),
        ({"model": "x" * 300}, "Check the path"),
        ({"repeats": 0}, "from 1 to"),
        ({"model": "./no/such/folder"}, "neither a folder nor a Hub id"),
        ({"model": __file__}, "Give the folder"),
        ({"model": "shape:llama-9"}, "shape:llama-3.1-8b"),
        ({"model": "shape:2x3x64"}, "multiple of 6"),
        ({"model": "shape:0x0x0"}, "out of range"),
        ({"prompt_file": __file__}, "no tokenizer"),
    ],
)
def test_bad_flags(flags, phrase):
    with pytest.raises(BadInput, match=phrase):
        plan(**{"model": SHAPE, **flags})


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("30m", 1800), ("2H", 7200)])
def test_times(text, seconds):
    assert values.seconds(text) == seconds


def test_a_bare_shape_is_a_llama():
    shape = parse_shape("shape:12x12x792")
    assert (shape.family, shape.vocabulary, shape.positions, shape.kv_heads) == ("llama", 32000, 8192, 12)
    assert (shape.mlp_width, parse_shape("shape:1x1x64").mlp_width) == (2112, 192)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "prompt.txt"
    path.write_bytes(f"café{newline}two{newline}".encode(encoding))
    assert list(read_prompt_file(path).contents.values()) == ["café\ntwo"]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"caf\xe9", "Save it as UTF-8"),
        (b"ab\0cd", "NUL"),
        (None, "cannot read"),
    ],
)
def test_bad_prompt_files(tmp_path, content, phrase):
    if content is not None:
        (tmp_path / "prompt.txt").write_bytes(content)
    with pytest.raises(BadInput, match=phrase):
        read_prompt_file(tmp_path / "prompt.txt")


@pytest.mark.parametrize(("text", "expected"), [("3%", 0.03), ("3", 0.03), ("0.5 %", 0.005)])
def test_precision_is_a_percentage(text, expected):
    assert plan(model=SHAPE, precision=text).settings.precision == expected


@pytest.mark.parametrize(("text", "phrase"), [("0.03", "Write 3% or 0.03%"), ("0%", "above 0"), ("100", "below 100")])
def test_a_precision_that_cannot_be_meant_is_refused(text, phrase):
    with pytest.raises(BadInput, match=phrase):
        plan(model=SHAPE, precision=text)


def test_a_case_keeps_its_id_wherever_its_prompt_file_is(tmp_path):
    (tmp_path / "p.txt").write_text("hello there")
    (case,) = plan(model="a/b", prompt_file=tmp_path / "p.txt", precision="3%", keep_prompts="yes").cases
    assert (case.id, case.work.prompt.path) == ("ddadea1a54fb", str(tmp_path / "p.txt"))


def test_a_models_name_is_never_its_users(tmp_path, monkeypatch):
    (home := tmp_path / "ada").mkdir()
    (home / "g.pt").touch()
    monkeypatch.setenv("HOME", str(home))
    assert [values.model_reference(text, tmp_path).name for text in ("~/g.pt", "~")] == ["g.pt", "~"]


def test_a_workload_with_no_shapes_says_why_it_takes_none():
    with pytest.raises(BadInput, match="a server needs weights"):
        check_model(ModelRef(kind="shape", name="shape:gpt-oss-20b", random_weights=True), WORKLOADS["serve"])
