import json

import click
import pytest
from click.testing import CliRunner

from baton.cli._options import given
from baton.cli._sources import MAX_CONFIG_BYTES, load_settings, variable
from baton.cli._up import up
from baton.core import StartupError
from baton.settings import REPEATABLE, Settings, flag

VERSION_1 = """\
version: 1
model: acme/small
decode: 3
local-prefill: never
enable-prefix-caching: false
revision: 0123
prefill-set:
  num-blocks: 22
"""
EXPECTED = Settings(
    model="acme/small",
    decode=3,
    local_prefill="never",
    enable_prefix_caching=False,
    revision="0123",
    prefill_set={"num_blocks": 22},
)


@pytest.fixture
def load(tmp_path):
    def from_sources(content=None, flags=None, variables=None):
        path = tmp_path / "baton.yaml"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(Settings, flags or {}, variables or {}, None if content is None else path)

    return from_sources


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1,
        VERSION_1.removeprefix("version: 1\n"),
        VERSION_1.encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("\n", "\r\n\r\n"),
        "# Staging\n---\n" + VERSION_1 + "etcd:\nseed: null\n",
        VERSION_1.replace("-", "_"),
        VERSION_1.replace("local-prefill: never", "Local Prefill: NEVER").replace("false", "Off"),
        VERSION_1.replace("decode: 3", "--decode: '3'"),
        VERSION_1.replace("  num-blocks: 22", "  - num-blocks=22"),
    ],
)
def test_a_version_1_file_means_the_same_however_it_was_saved(load, content):
    assert load(content) == EXPECTED


def test_a_setting_that_may_be_left_out_takes_its_choices_in_any_letter_case_too(load):
    assert load("quantization: AWQ-Marlin").quantization == "awq_marlin"
    assert load("decode: 1", {"quantization": "INT8"}).quantization == "int8"


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    content = "prefill: 1\ndecode: 1\nport: 1\ndecode-set: {num-blocks: 1, block-size: 1, max-num-seqs: 1}"
    variables = {"BATON_PREFILL": "2", "BATON_DECODE": "2", "BATON_DECODE_SET": "num-blocks=2,block-size=2"}
    settings = load(content, {"prefill": "3", "decode_set": ("num-blocks=3",)}, variables)
    own = settings.for_role("decode")
    assert (settings.prefill, settings.decode, settings.port) == (3, 2, 1)
    assert (own.num_blocks, own.block_size, own.max_num_seqs) == (3, 2, 1)
    assert settings.for_role("prefill").block_size == 16


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"content": "decod: 2"}, "'decod' is not one of the settings of .*baton.yaml. Did you mean decode?"),
        ({"content": "decode: two"}, "decode in .*baton.yaml is 'two'. Input should be a valid integer"),
        ({"content": "decode: [1, 2]"}, "decode in .*baton.yaml is not a single value"),
        ({"content": "num-blocks: 1\nnum_blocks: 2"}, "line 2: 'num_blocks' is given twice"),
        ({"content": "port: 1\n\tdecode: 2"}, "line 2"),
        ({"content": "decode=2"}, "must hold lines of `key: value`"),
        ({"content": "version: 2"}, "version that this release cannot read"),
        ({"content": b"model: caf\xe9"}, "not YAML in UTF-8"),
        ({"content": "#" * (MAX_CONFIG_BYTES + 1)}, "limit of 64 KiB"),
        ({"flags": {"decode": "0"}}, "--decode is '0'. Input should be greater than or equal to 1"),
        ({"flags": {"shutdown_timeout": "nan"}}, "--shutdown-timeout is 'nan'"),
        ({"flags": {"dtype": "float16"}}, "'auto', 'float32' or 'bfloat16'"),
        ({"flags": {"prefill_set": ("num-blocks",)}}, "--prefill-set takes KEY=VALUE"),
        ({"flags": {"prefill_set": ("dtype=float32",)}}, "'dtype' is not one of the settings of --prefill-set"),
        ({"flags": {"decode_set": ("num-blocks=0",)}}, "num-blocks in --decode-set is '0'"),
        ({"flags": {"allowed_origins": ("*", "app.example")}}, "is 'app.example'. Write an origin as https://"),
        ({"content": "allowed-origins: [https://a.example/chat]"}, "with no path"),
        ({"variables": {"BATON_ALLOWED_ORIGINS": "https://a.example,https://b.example"}}, "several as a JSON list"),
        ({"content": "served-model-name: {a: b}"}, "served-model-name in .* is not a single value"),
        ({"content": "api-key: [good, not good]"}, r"^api-key in \S+ must be 1 to 1,024 characters"),
        ({"variables": {"BATON_API_KEY": "[]"}}, "BATON_API_KEY must be 1 to 1,024 characters"),
        ({"variables": {"BATON_NUM_BLOCK": "2"}}, "Did you mean BATON_NUM_BLOCKS"),
        ({"variables": {"BATON_PORT": "tcp://baton:8000"}}, "BATON_PORT .* Kubernetes .*enableServiceLinks"),
    ],
)
def test_a_wrong_setting_is_named_with_where_it_was_written(load, sources, message):
    with pytest.raises(StartupError, match=message):
        load(**sources)


def test_other_programs_variables_are_passed_over_with_a_warning(load, caplog):
    assert load(variables={"BATON_SERVICE_HOST": "x", "BATON_PORT": ""}) == Settings()
    assert "BATON_SERVICE_HOST" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"max_num_seqs": 9, "max_num_batched_tokens": 8},
            r"--max-num-seqs \(9\) exceeds --max-num-batched-tokens \(8\)",
        ),
        (
            {"prefill_set": {"prefill_chunk_size": 4096}, "max_num_batched_tokens": 2048},
            "On prefill nodes, --prefill-chunk-size",
        ),
        ({"prefill_chunk_size": 8, "enable_chunked_prefill": False}, "contradicts --no-enable-chunked-prefill"),
        (
            {"load_balance_method": "cache_aware", "enable_prefix_caching": False},
            "contradicts --no-enable-prefix-caching",
        ),
    ],
)
def test_settings_that_contradict_each_other_are_refused_by_name(settings, message):
    with pytest.raises(StartupError, match=message):
        Settings(**settings).scheduler_config("prefill", on_gpu=False, default_blocks=1)


def test_a_prefill_node_is_prefill_first_whatever_the_flags_say():
    settings = Settings(decode_policy="decode-first", max_num_batched_tokens=100)
    config = settings.scheduler_config("prefill", on_gpu=False, default_blocks=1)
    assert (config.policy, config.max_num_seqs, config.chunk_size) == ("prefill-first", 100, 100)


def test_every_setting_is_in_the_help_and_the_manual(pytestconfig):
    help_text, manual = (
        CliRunner().invoke(up, ["--help"]).output,
        (pytestconfig.rootpath / "docs/settings.md").read_text(),
    )
    for name in Settings.model_fields:
        assert flag(name) in help_text
        assert f"`{flag(name)}`" in manual


@pytest.mark.parametrize("name", REPEATABLE)
def test_several_values_come_as_repeated_flags_or_as_a_list(load, name):
    values = ("a=/a", "b=/b") if name == "lora_modules" else ("http://a", "http://b")
    for sources in (
        {"flags": given(up.make_context("up", [f"{flag(name)}={each}" for each in values]).params)},
        {"flags": {name: (json.dumps(values),)}},
        {"variables": {variable(name): json.dumps(values)}},
        {"content": f"{name}:\n  - {values[0]}\n  - {values[1]}"},
    ):
        assert getattr(load(**sources), name) == values


@pytest.mark.parametrize("value", ["a,b", "[a]", "[1]", "123", '"a"'])
def test_a_single_value_is_never_split(load, value):
    settings = load(variables={"BATON_API_KEY": value, "BATON_SERVED_MODEL_NAME": value})
    assert settings.api_key == settings.served_model_name == (value,)


def test_an_origin_is_kept_as_a_browser_sends_it(load):
    origins = "HTTPS://App.example:443/", "http://[::1]:80", "http://localhost:8080"
    expected = "https://app.example", "http://[::1]", "http://localhost:8080"
    assert load(flags={"allowed_origins": origins}).allowed_origins == expected


@pytest.mark.parametrize(
    "words",
    [
        "--api-key a hunter2",
        "--api-key=a hunter2 --decode 2",
        "--api-key a hunter2 acme/small",
        "acme/small --api-key a hunter2",
        "--model acme/small --api-key a hunter2",
        "--api-key abcdefghijk hunter2/abc",
        "--cluster-token a hunter2",
    ],
)
def test_a_stray_word_that_could_be_a_key_is_refused_unseen(words):
    with pytest.raises(click.UsageError, match="repeat --api-key") as refusal:
        up.make_context("up", words.split())
    assert "hunter2" not in refusal.value.format_message()


@pytest.mark.parametrize("words", ["--api-key a acme/small", "--api-key a here", "gpt2 --api-key a", "--api-key a old"])
def test_a_model_may_follow_a_key_where_it_is_surely_one(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for file in "here/config.json", "models--old/refs/main", "models--old/snapshots/abc/config.json":
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("abc")
    params = up.make_context("up", words.split()).params
    assert (params["api_key"], params["model_argument"]) == (("a",), words.replace("--api-key a", "").strip())


def test_speculation_is_json_or_a_mapping(load):
    text = '{"method": "ngram", "num_speculative_tokens": 4}'
    expected = Settings(speculative_config=json.loads(text))
    assert expected.speculation.num_speculative_tokens == 4
    assert load(flags={"speculative_config": text}) == load(variables={"BATON_SPECULATIVE_CONFIG": text}) == expected
    assert load(f"speculative-config: '{text}'") == expected
    assert load("speculative-config:\n  method: ngram\n  num-speculative-tokens: 4") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ngram", "Write a JSON object"),
        ('{"method": "eagle", "parallel_drafting": true}', "Its method is 'eagle'. Input should be 'ngram' or"),
        ('{"method": "ngram", "num_tokens": 4}', "Baton has no key 'num_tokens'. It has: method, "),
        ('{"method": "ngram"}', "Give it num_speculative_tokens"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "Its num_speculative_tokens is 0"),
        ('{"method": "draft_model", "num_speculative_tokens": 4}', "Give it a model"),
        ('{"method": "ngram", "model": "a", "num_speculative_tokens": 4}', "The method ngram takes no model"),
    ],
)
def test_bad_speculation_is_refused_by_name(load, text, message):
    with pytest.raises(StartupError, match=f"--speculative-config cannot be used. {message}"):
        load(flags={"speculative_config": text})
