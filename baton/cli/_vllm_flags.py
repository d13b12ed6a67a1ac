"""What Baton makes of vLLM's flags. One that is in no table here, and is not Baton's own, is refused."""

RENAMED = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "asc": "api-server-count",
    "O": "optimization-level",
    "tensor-parallel": "tensor-parallel-size",
    "device-memory-utilization": "gpu-memory-utilization",
    "num-gpu-blocks-override": "num-blocks",
    "disable-log-requests": "no-enable-log-requests",
}

# Only what can change neither an answer nor who may get one belongs here. A bare name is a switch, NAME=* takes any
# value, NAME=+ several, and NAME=A|B is needless only with one of these values.
NEEDLESS = {
    "it finds the format of tool calls and reasoning in the chat template": (
        "enable-auto-tool-choice enable-reasoning "
        "tool-call-parser=hermes|llama3_json|mistral|granite|granite4|phi4_mini_json|qwen3_coder|qwen3_xml|openai "
        "reasoning-parser=qwen3|deepseek_r1|mistral|granite|openai_gptoss"
    ),
    "it never runs a checkpoint's code": "trust-remote-code",
    "it divides every expert among a node's ranks": "enable-expert-parallel",
    "it serves only text": "language-model-only limit-mm-per-prompt=* mm-processor-cache-gb=*",
    "it chooses its own kernels, graphs and processes": (
        "attention-backend=* compilation-config=* optimization-level=* performance-mode=* cudagraph-capture-sizes=+ "
        "max-seq-len-to-capture=* async-scheduling disable-cascade-attn disable-custom-all-reduce "
        "distributed-executor-backend=mp|ray|uni safetensors-load-strategy=* max-parallel-loading-workers=*"
    ),
    "it keeps adapters on disk, and divides them among the ranks": "max-cpu-loras=* fully-sharded-loras",
    "it recomputes a preempted sequence": "swap-space=*",
    "it scales each token's 8-bit KV by itself": "calculate-kv-scales",
    "its log has no prompts, access lines or periodic figures": (
        "disable-log-stats disable-uvicorn-access-log uvicorn-log-level=* max-log-len=* use-tqdm-on-load"
    ),
    "it does so anyway": (
        "enable-prompt-tokens-details enable-request-id-headers enable-ssl-refresh max-model-len=auto|-1 "
        "pipeline-parallel-size=1 data-parallel-size=1 nnodes=1 api-server-count=1 cpu-offload-gb=0 "
        "load-format=hf|safetensors|gguf config-format=auto|hf tokenizer-mode=auto|hf "
        "generation-config=auto model-impl=auto|vllm runner=auto|generate task=auto|generate stream-interval=1 "
        "chat-template-content-format=auto|string guided-decoding-backend=auto|guidance ssl-cert-reqs=0 "
        "long-prefill-token-threshold=0 lora-dtype=auto"
    ),
}

# NAME=A|B is a flag of Baton's own, with values that only vLLM takes.
REFUSED = {
    "Use --dtype bfloat16 or float32. Both read float16 checkpoints.": "dtype=half|float16|float",
    "Baton does not read that format. Drop it to use the one that Baton finds in the chat template.": (
        "tool-call-parser tool-parser-plugin reasoning-parser reasoning-parser-plugin"
    ),
    "Split a node with --tensor-parallel-size.": "pipeline-parallel-size cpu-offload-gb",
    "Count the copies of the model with --prefill and --decode.": "data-parallel-size kv-transfer-config",
    "Run several hosts with `baton launch`.": "nnodes node-rank master-addr master-port headless",
    "Use --controllers.": "api-server-count",
    "Use --num-blocks.": "kv-cache-memory-bytes",
    "Use --prefill-chunk-size.": "long-prefill-token-threshold",
    "Use --kv-cache-dtype fp8, which is e4m3, or int8. auto follows --dtype.": (
        "kv-cache-dtype=fp8_e4m3|fp8_e5m2|fp8_inc|fp8_ds_mla|bfloat16|float16"
    ),
    "Merge the adapter into the model, and serve that.": "lora-extra-vocab-size default-mm-loras",
    "Use --speculative-config.": (
        "speculative-model num-speculative-tokens ngram-prompt-lookup-min ngram-prompt-lookup-max"
    ),
    "Serve a folder with a copy of the model, and change its config.json.": "hf-overrides rope-scaling rope-theta",
    "Serve a folder with a copy of the model, and change its generation_config.json.": (
        "generation-config override-generation-config"
    ),
    "Give MODEL or --tokenizer a folder in Hugging Face's format.": ("tokenizer-mode tokenizer-revision config-format"),
    "Send chat_template_kwargs with each request, or use --chat-template.": "default-chat-template-kwargs",
    "Set the variable HF_TOKEN.": "hf-token",
    "Set the variable HF_HUB_CACHE.": "download-dir",
    "Put a proxy in front that does this.": (
        "ssl-ca-certs ssl-cert-reqs ssl-ciphers middleware root-path uds allow-credentials allowed-methods "
        "allowed-headers"
    ),
}
