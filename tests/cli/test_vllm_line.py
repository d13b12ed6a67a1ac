"""A launch line or a config file that was written for vLLM."""

import logging
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from baton.cli._up import _load, head, serve
from baton.core import StartupError
from baton.launch.ssh import HostAssignment
from baton.settings import Settings


@pytest.fixture
def read(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "baton")
    monkeypatch.setattr("baton.cli._up.hide_command_line", lambda _: None)

    def settings_of(line):
        flags = serve.make_context("serve", shlex.split(line)).params
        return _load(Settings, flags.pop("model_argument"), flags.pop("config"), flags, HostAssignment())

    return settings_of


def refusal(line, command=serve):
    with pytest.raises(click.UsageError) as error:
        command.make_context("serve", shlex.split(line))
    return error.value.format_message()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a/b --enable-reasoning --reasoning-parser deepseek_r1", {}),
        ("a/b --enable-auto-tool-choice --tool-call-parser hermes --port 9000", {"port": 9000}),
        ("a/b --tool-call-parser openai --reasoning-parser openai_gptoss", {}),
        ("a/b --tool-call-parser=llama3_json --chat-template t.jinja", {"chat_template": "t.jinja"}),
        (
            "a/b --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
            {"tensor_parallel_size": 2, "max_model_len": 32768, "enforce_eager": True},
        ),
        ("--trust-remote-code a/b -tp 8 -pp 1 --dtype auto", {"tensor_parallel_size": 8}),
        ("--model a/b -tp=4 --gpu_memory_utilization=0.5", {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.5}),
        ("a/b --served_model_name x_1 y --seed 0", {"served_model_name": ("x_1", "y"), "seed": 0}),
        ("--served-model-name x a/b", {"served_model_name": ("x",)}),
        ("a/b -O3 -cc.mode=3 --compilation-config '{\"a\": 1}' --cudagraph-capture-sizes 1 2 4 --swap-space 16", {}),
        ("a/b --max-model-len -1 --load-format safetensors --kv-cache-dtype auto --no-enable-lora", {}),
        (
            'a/b --enable-lora --lora-modules x=/x=1 \'{"name": "y", "path": "c/d"}\' --max-cpu-loras 9',
            {"enable_lora": True, "lora_modules": ("x=/x=1", "y=c/d")},
        ),
        ("a/b --disable-log-requests --num-gpu-blocks-override 9", {"enable_log_requests": False, "num_blocks": 9}),
        ("a/b --no_enable_prefix_caching --api_key -tp", {"enable_prefix_caching": False, "api_key": ("-tp",)}),
        ("a/b --max-model-len 8k --max-num-batched-tokens 8K", {"max_model_len": 8000, "max_num_batched_tokens": 8192}),
        ("a/b -q awq", {"quantization": "awq"}),
        ("a/b --kv_cache_dtype fp8 --calculate-kv-scales", {"kv_cache_dtype": "fp8"}),
        ("a/b --max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len 1M -- a/b", {"max_model_len": 1 << 20}),
    ],
)
def test_a_line_that_baton_can_honour_means_what_it_does_to_vllm(read, line, expected):
    assert read(line) == Settings(model="a/b", **expected)


@pytest.mark.parametrize("length", ["1.5K", "8kb", "k", "0k", "9999M"])
def test_a_length_that_vllm_would_not_read_is_refused(read, length):
    with pytest.raises(StartupError, match=f"--max-model-len is '{length}'"):
        read(f"--max-model-len {length}")


def test_each_needless_flag_gets_a_note(read, caplog):
    read("--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes --port 9000")
    assert [note.split(":")[0] for note in caplog.messages] == [
        "Baton does not need --trust-remote-code",
        "Baton does not need --enable-auto-tool-choice, --tool-call-parser",
    ]


@pytest.mark.parametrize("command", [serve, head])
def test_one_message_names_every_refused_flag_with_what_to_use_and_no_value(command):
    line = (
        "a/b -dp 4 --dtype half --trust-remote-code --hf-token hunter2 --rope-scaling '{\"factor\": 4}' --decod 2 "
        "--default-mm-loras a=hunter2 b=hunter2 --new-in-vllm=hunter2 --api-keys hunter2"
    )
    message = refusal(line, command)
    advice = dict(each.strip().split(": ", 1) for each in message.splitlines()[1:])
    expected = {
        "-dp": "--decode",
        "--dtype": "bfloat16",
        "--hf-token": "HF_TOKEN",
        "--rope-scaling": "config.json",
        "--decod": "Did you mean --decode?",
        "--default-mm-loras": "Merge",
        "--new-in-vllm": "no such setting",
        "--api-keys": "Did you mean --api-key?",
    }
    assert list(advice) == list(expected)
    assert [flag for flag, words in expected.items() if words not in advice[flag]] == []
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "flag",
    [
        "--tool-call-parser pythonic",
        "--tool-call-parser",
        "--reasoning-parser glm45",
        "--generation-config vllm",
        "--kv-cache-dtype fp8_e5m2",
        "--tokenizer-mode mistral",
        "--hf-overrides.rope_theta 1",
        "--ssl-cert-reqs 2",
        "--ssl-ca-certs ca.pem",
        "--middleware auth.check",
    ],
)
def test_a_flag_that_could_change_answers_or_security_is_never_ignored(flag):
    message = refusal(f"a/b {flag}")
    assert f"{flag.split()[0]}: " in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    "words",
    [
        "'--api-key hunter2' --enforce-eager",
        "'--enforce-eager --api-key hunter2'",
        "'--trust-remote-code --api-key=hunter2'",
        "'--swap-space=4 --api-key hunter2'",
        "'--api-keys hunter2'",
    ],
)
def test_words_that_are_quoted_as_one_argument_are_refused_unseen_and_never_dropped(words):
    message = refusal(f"a/b {words}")
    assert "quoted in the same argument" in message
    assert "hunter2" not in message


def test_a_config_file_is_read_like_the_line(read, tmp_path, caplog):
    file = tmp_path / "vllm.yaml"
    file.write_text("max_model_len: 8K\ntrust_remote_code: true\nenable-lora: false\nnum-gpu-blocks-override: 9\n")
    assert read(f"--config {file}") == Settings(max_model_len=8192, num_blocks=9)
    assert "does not need trust_remote_code" in caplog.text
    file.write_text("cpu-offload-gb: 4\nport: 9000\ndtype: half\n")
    with pytest.raises(StartupError, match=r"keys of \S+vllm.yaml:\n  cpu-offload-gb: .*\n  dtype: Use"):
        read(f"--config {file}")


def test_vllms_key_variable_is_not_passed_over_in_silence(read, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    read("--api-key a")
    assert not caplog.messages
    read("")
    assert "Set BATON_API_KEY" in caplog.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve --swap_space 4 --max_model_len 0", ["does not need --swap_space", "--max-model-len is '0'"]),
        ("join 127.0.0.1:1 --cluster_token a hunter2", ["may be a secret"]),
    ],
)
def test_the_command_takes_serve_and_underscores(line, expected):
    done = subprocess.run([Path(sys.executable).with_name("baton"), *line.split()], capture_output=True, text=True)
    assert done.returncode
    assert [words for words in expected if words not in done.stderr] == []
