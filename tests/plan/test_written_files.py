"""Suites and chats as people write them, the editors' schema, and the parsers under fuzzing."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import genbench
from genbench.core import files, shapes
from genbench.core.errors import BadInput
from genbench.core.plan import MAX_CASES, TARGET_NAMES, ModelRef
from genbench.plan import suites
from genbench.plan.suite_schema import suite_schema
from genbench.plan.suites import TOP_KEYS, load_suite
from genbench.plan.sweep import OPTIONS, check_model
from genbench.workloads import WORKLOADS
from genbench.workloads.audio.spec import parse_audio_shape
from genbench.workloads.text.prompt_files import is_canonical, read_chats
from support.running import writer

PLAIN = """
defaults: {keep_going: true}
runs: [{model: a/b, batch_size: [1, 2], quantize: bnb-nf4, seed: 3}]
"""
SPELLINGS = [
    "Defaults: {KEEP-GOING: On}\nRUNS: {Model: a/b, batchSize: '1, 2', quantize: BNB_NF4, seed: [3]}",
    "---\ndefaults: {--keep-going: 1}\nruns:\n- {model: a/b, Batch Size: [1.0, '2'], quantize: bnb-nf4, seed: 0.3E+01}",
    "description:\ntargets:\ndefaults: {keep_going: 'yes', model: a/b, batch_size: 1..2, quantize: bnb-nf4, seed: 3}\n"
    "runs: [{}]",
    "x-sizes: &small [1]\nx-base: &base {model: a/b, seed: 9, batch-size: 7}\nx-other: &other {model: c/d}\n"
    "defaults: {keep_going: true}\nruns: [{<<: [*base, *other], batch_size: [*small, 2], quantize: bnb-nf4, seed: 3}]",
    "name: mine\ndefaults: {keep_going: true, max_time: null, threads: 4}\n"
    "runs: {description: Short, model: a/b, batch_size: [1, 2], quantize: bnb-nf4, seed: 3, threads: ~, chat: null}",
    '{"$schema": "suite.schema.json", "defaults": {"keep_going": true},\n'
    '"runs": {"model": "a\\/b", "batch_size": [1, 2], "quantize": "bnb-nf4", "seed": "3"}}',
]
COMMENTED_JSON = """// Mine
{ /* "runs": 0, */ "description": "a // b \\ud83d\\ude00", # too
\t"defaults":{"keep_going":true,},
\t"runs":[{"model":"a/b","batch_size":[1,2,],"quantize":"bnb-nf4","seed":3},],
}"""
CHAT = [{"content": "Be brief.", "role": "system"}, {"content": "Why?\n\t\x85é", "role": "user"}]
REQUEST = {
    "messages": [*CHAT, {"from": "gpt", "tool_calls": [{"function": {"arguments": "{}"}}]}],
    "tools": [{"name": "f"}],
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return writer(tmp_path_factory.mktemp("written"), "mine.yaml")


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(suite_schema())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def plan_of(path):
    return load_suite(str(path)).plan({})


@pytest.mark.parametrize("text", SPELLINGS)
def test_every_spelling_gives_one_plan_and_passes_the_schema(written, validator, text):
    assert plan_of(written(text)) == plan_of(written(PLAIN))
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["mine.json", "mine.yaml"])
def test_json_with_comments_and_trailing_commas(written, name, encoding):
    assert plan_of(written(COMMENTED_JSON.replace("\n", "\r\n"), name, encoding)) == plan_of(written(PLAIN))


@pytest.mark.parametrize(
    ("name", "text", "phrase"),
    [
        ("mine.json", '{"runs": {\n"batch-size": 1,\n"Batch_Size": 2}}', "line 3: batch_size .* here and on line 2"),
        ("mine.json", '{\n\n"rusn": []}', "line 3: 'rusn' is not a key. Did you mean runs"),
        ("mine.json", '{"runs": {"model": "a/b"\n"seed": 1}}', "line 2: this is not valid JSON: Expecting ','"),
        ("mine.json", '{"runs": {"model": "C:\\models"}}', "line 1: .* write each backslash twice"),
        ("mine.json", '{"runs":\n[{"model": "a/b"}', "line 2: .* commas and brackets"),
        ("mine.yaml", "runs:\n\t- model: a/b", "line 2: .* Indent with spaces"),
        ("mine.yaml", "runs:\n  - model: a\x07b", "line 2: .* control character"),
        ("mine.json", '```json\n{"runs": {}}\n```', "line 1: .* Markdown fence"),
        ("mine.yaml", "version:\xa01\nruns: {}", "line 2: .* no-break space"),
        ("mine.yaml", "runs:\n- model: a/b\n\xa0\xa0targets: {}", "line 3: a no-break space"),
        ("mine.yaml", "model: a/b", "line 1: model is an option. Move it under `defaults`"),
        ("mine.yaml", "runs: {model: a/b, output: x}", "line 1: .* Give it as a flag: --output"),
        ("mine.yaml", "runs: {model: a/b, batch_size: 1,2}", "line 1: .* put a list in brackets"),
        ("mine.yaml", "runs: {model: a/b, new_tokens: 1.000}", "line 1: new_tokens: '1.000' will not do"),
        ("mine.yaml", 'runs: {chat: "a\\0b"}', "line 1: chat: .* NUL"),
        ("mine.yaml", "runs: {model: a/b}\n---\nruns: {model: c/d}", "line 3: a second document"),
        ("mine.yaml", "runs: !include more.yaml", "line 1: genbench does not read the tag !include"),
        ("mine.yaml", "runs: &all [*all]", r"line 1: \*all stands for nothing"),
        ("mine.yaml", "runs:\n  - model: a/b\n  -\n", "line 3: this run is empty"),
        ("mine.yaml", "runs:\n  - model: a/b\n  - seed: 1", "line 3: no model was named"),
        ("mine.yaml", "x-a: &a {sede: 1}\nruns: {<<: *a}", "line 1: 'sede' is not a key. Did you mean seed"),
        ("mine.yaml", "x-a: [&a {seed: 1}, &b {seed: 2}]\nruns:\n  <<: *a\n  <<: *b", "line 4: << is given twice"),
        ("mine.yaml", "runs:\n  prompt_tokens: 1,500", "line 2: .* Write 1500 for one, or '1, 500' for two"),
        ("mine.yaml", "runs:\n  frames: 512, 16,384", "line 2: .* Write 16384 for one"),
        ("mine.yaml", "runs:\n  model: shape:1x1x64, a/b", "line 2: .* commas do not part models"),
        ("mine.yaml", "runs:\n  threads:", "line 2: expected one value"),
        ("mine.yaml", "runs:\n- name: short", "line 2: .* `description`"),
        ("mine.yaml", "name: a\ndefaults: {name: b}", "line 2: name is given twice"),
        ("mine.yaml", "matrix: 1\nversion: 2", "line 2: .* Upgrade"),
    ],
)
def test_a_refusal_names_the_file_and_the_line(written, name, text, phrase):
    with pytest.raises(BadInput, match=f"{name}, {phrase}"):
        plan_of(written(text, name))


def test_numbers_with_an_exponent(written):
    text = '{"defaults": {"price_per_hour": 7.6E-01, "timeout": 1.8e3}, "runs": {"model": "a/b", "new_tokens": 1e3}}'
    plan = plan_of(written(text, "mine.json"))
    assert (plan.settings.price_per_hour, plan.settings.timeout_s, plan.cases[0].work.new_tokens) == (0.76, 1800, 1000)


@pytest.mark.parametrize(
    ("text", "numbers"), [("4_096", [4096]), ("8, 192", [8, 192]), ("64,512", [64, 512]), ("4,8,192", [4, 8, 192])]
)
def test_marks_within_numbers(text, numbers):
    assert OPTIONS["prompt_tokens"].read([text], Path()) == numbers


@pytest.mark.parametrize("option", ["prompt_tokens", "new_tokens", "block_size", "frames"])
@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("1,500", "1500 for one, or '1, 500' for two"),
        ("1,128", "1128 for one, or '1, 128' for two"),
        ("12,500", "12500 for one, or '12, 500' for two"),
        ("512,1,500", "1500 for one"),
        ("1,500,2,500", "1500 for one"),
        ("128, 2,500", "2500 for one"),
        ("1,500..4000+500", "1500 for one"),
        ("1..1,500", "1500 for one"),
        ("512..4,096+512", "4096 for one"),
        ("128,000", r"128000 for one\."),
        ("262,144", "262144 for one"),
    ],
)
def test_a_length_that_reads_as_thousands_is_refused(option, text, spellings):
    with pytest.raises(BadInput, match=f"Write {spellings}"):
        OPTIONS[option].read([text], Path())


def test_thousands_are_refused_from_python_too_but_batch_sizes_stay_a_list():
    with pytest.raises(BadInput, match=r"prompt_tokens: .* Write 1500 for one"):
        genbench.run(model="a/b", prompt_tokens="1,500")
    with pytest.raises(BadInput, match="Write 1500"):
        OPTIONS["max_length"].read(["1,500"], Path())
    assert OPTIONS["batch_size"].read(["1,128"], Path()) == [1, 128]
    assert OPTIONS["prompt_tokens"].read(["128,512", "32,256", "100,200"], Path()) == [128, 512, 32, 256, 100, 200]


def test_two_merge_keys_that_do_not_clash_both_count(written):
    text = "x-a: [&a {model: a/b}, &b {seed: 2}]\nruns:\n  <<: *a\n  <<: *b"
    assert plan_of(written(text)) == plan_of(written("runs: {model: a/b, seed: 2}"))


def test_a_piped_suites_paths_start_at_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models/mine").mkdir(parents=True)
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as file:
            file.write("runs: {model: models/mine}")
        assert plan_of(f"/dev/fd/{reader}").cases[0].work.model.kind == "folder"


def test_paths_on_a_containers_mounts_are_not_looked_for_here(written):
    path = written(
        "defaults: {wav: /mnt/x/a.wav}\nruns: [{model: /mnt/x/neff/, source_model: /mnt/x/plain},\n"
        "{workload: train, model: a/b, data: /mnt/x}, {workload: vocoder, model: a/b}]"
    )
    with files.mounted_elsewhere(["/mnt/x/"]):
        text, train, *_ = plan_of(path).cases
        assert not any(map(files.is_mounted_elsewhere, ["/mnt/xy", "/mnt/x/../y", "mnt/x"]))
    assert (text.work.model.kind, text.work.model.source_model.path) == ("folder", "/mnt/x/plain")
    assert train.work.data == "/mnt/x"
    with pytest.raises(BadInput, match="cannot read"):
        plan_of(path)


def test_the_schema_and_the_reader_take_the_built_in_suites_and_the_manuals(written, validator):
    manual = (Path(__file__).parents[2] / "docs" / "suites.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert examples and all(plan_of(written(text)).cases for text in examples)
    for text in [*examples, *(path.read_text() for path in Path(suites.__file__).parent.glob("builtin/*.yaml"))]:
        validator.validate(yaml.safe_load(text))
    validator.validate(
        {"runs": {}, "defaults": {name: o.default for name, o in OPTIONS.items() if o.default is not None}}
    )


@pytest.mark.parametrize(
    "text",
    [
        "description: no runs",
        "{runs: [], version: 1}",
        "{runs: {}, default: {}}",
        "{runs: {}, columns: [ttft]}",
        "{runs: {}, targets: {gpu: {}}}",
        "{runs: {}, targets: {cpu: {batch_size: 1}}}",
        "{runs: {}, defaults: {keep_going: maybe}}",
        "{runs: {}, defaults: {timeout: soon}}",
        "runs: [{batch_sise: 1}]",
        "runs: [{batch_size: 1...8}]",
        "runs: [{new_tokens: max}]",
        "runs: [{engine: [eager, compield]}]",
        "runs: [{seed: [1, 2]}]",
        "runs: [{repeats: 2}]",
        "runs: [{targets: {cpu: {price_per_hour: 1}}}]",
    ],
)
def test_the_schema_and_the_reader_refuse_the_same_slips(written, validator, text):
    assert not validator.is_valid(yaml.safe_load(text))
    with pytest.raises(BadInput):
        load_suite(str(written(text)))


def result_or_refusal(read, *arguments):
    try:
        return read(*arguments)
    except BadInput as refusal:
        assert str(refusal).endswith(".")
        return None


numbers = st.integers(0, 40) | st.integers(0, 10**11)


@given(numbers, numbers, st.sampled_from("+xX"), numbers)
def test_a_range_holds_just_the_numbers_that_it_says(first, last, sign, step):
    found = result_or_refusal(OPTIONS["new_tokens"].read, [f"{first}..{last}{sign}{step}"], Path())
    if found is None:
        sound = 1 <= first <= last < 2**31 and (1 if sign == "+" else 2) <= step < 2**31
        assert not sound or (sign == "+" and (last - first) // step >= MAX_CASES)
    else:
        following = [each + step if sign == "+" else each * step for each in found]
        assert found == [first, *following[:-1]] and found[-1] <= last < following[-1]


@given(
    st.builds("{}x{}X{}".format, numbers, numbers, numbers | st.integers(1, 64).map(lambda n: n * 240))
    | st.text("0123456789xX-. ²", max_size=14)
    | st.sampled_from([name for spec in WORKLOADS.values() for name in spec.shapes]),
    st.sampled_from([*WORKLOADS.values()]),
)
def test_any_shape_can_be_built_or_is_refused(name, workload):
    result_or_refusal(check_model, ModelRef(kind="shape", name=f"shape:{name}"), workload)
    for parse in (shapes.parse_shape, parse_audio_shape):
        if shape := result_or_refusal(parse, f"shape:{name}"):
            assert 1 <= shape.layers <= shapes.MAX_LAYERS and (shape.head_width or shape.width / shape.heads) % 2 == 0


WORDS = [
    "a/b",
    "shape:2x2x64",
    "1..4",
    "1,max",
    "eager",
    "int8",
    "audio",
    "train",
    "~",
    "~\0",
    ".",
    "",
    "\ud800",
    "30m",
]
scalars = st.sampled_from([*WORDS, None, True, 0, 2, -1, 1.5, 10**30]) | st.text(max_size=4)
keys = st.sampled_from([*OPTIONS, *TOP_KEYS, *TARGET_NAMES, "<<", "role", "content"])
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
)


@given(
    st.sampled_from(["top", "defaults", "run", "cpu"]), keys, anything, st.sampled_from([json.dumps, yaml.safe_dump])
)
def test_any_value_at_any_key_gives_a_plan_or_a_refusal(written, where, key, value, dump):
    parts = {"defaults": {}, "run": {"model": "a/b"}, "cpu": {}}
    parts["top"] = {"defaults": parts["defaults"], "targets": {"cpu": parts["cpu"]}, "runs": [parts["run"]]}
    parts[where][key] = value
    if plan := result_or_refusal(plan_of, written(dump(parts["top"]))):
        assert all(plan.on_target(target).cases for target in TARGET_NAMES) and plan.model_dump_json()


@settings(max_examples=200)
@given(st.sampled_from([*SPELLINGS, COMMENTED_JSON, json.dumps(CHAT), json.dumps(REQUEST)]), st.data())
def test_any_slip_of_the_hand_gives_a_result_or_a_refusal(written, text, data):
    at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 3))
    slip = data.draw(st.text("[]{}:,\"'\\/*&#!?|>%- \t\n0x\x85\ufeff", max_size=3))
    path = written(text[:at] + slip + text[at + cut :], data.draw(st.sampled_from(["mine.yaml", "mine.json"])))
    result_or_refusal(plan_of, path)
    if chat := result_or_refusal(read_chats, path):
        assert all(map(is_canonical, chat.contents.values()))
