"""The flags of `vllm serve`, by what becomes of them. They follow vLLM 0.36 and its recipes.

In each list of names, `name` is a switch, `name=` takes a value, and `name=...` takes several.
"""

from typing import Literal, NamedTuple

# These are kvferry's flags too.
SHARED = """
    allow-credentials allowed-origins api-key block-size chat-template default-chat-template-kwargs
    dtype enable-prefix-caching enforce-eager gpu-memory-utilization kv-cache-dtype
    kv-offloading-size load-format max-model-len max-num-batched-tokens max-num-seqs quantization
    otlp-traces-endpoint reasoning-parser revision served-model-name tokenizer tokenizer-revision
    tool-call-parser
"""
# These become settings of kvferry's.
_TRANSLATED = """
    model= tensor-parallel-size= data-parallel-size= speculative-config= max-num-queued-reqs=
    shutdown-timeout= no-enable-prefix-caching
"""
# Without these, a client gets what it would have got with them. Each key is the reason.
_UNNEEDED = {
    "no code from a model's folder ever runs": "trust-remote-code code-revision= model-impl=",
    "tool calls are always parsed": "enable-auto-tool-choice",
    "reasoning is found between <think> and </think>": "enable-reasoning reasoning-config=",
    "experts are always sharded over a worker's ranks": """
        enable-expert-parallel enable-ep-weight-filter expert-placement-strategy= enable-eplb
        eplb-config= all2all-backend= enable-dbo disable-custom-all-reduce
    """,
    "the tokenizer and the config are read from their Hugging Face files": """
        tokenizer-mode= config-format= chat-template-content-format=
    """,
    "long prompts are always read in chunks, and steps overlap where they can": """
        enable-chunked-prefill async-scheduling long-prefill-token-threshold= stream-interval=
        max-num-partial-prefills= num-scheduler-steps= performance-mode=
    """,
    "kernels are chosen for the platform, and --kernels switches one": """
        attention-backend= attention-config= moe-backend= linear-backend= kernel-config=
        enable-flashinfer-autotune disable-cascade-attn additional-config=
    """,
    "nothing is compiled, and graphs are captured unless --enforce-eager is given": """
        compilation-config= optimization-level= cudagraph-capture-sizes=... cuda-graph-sizes=...
        max-cudagraph-capture-size= max-seq-len-to-capture=
    """,
    "the KV cache is laid out for the model, and preempted requests are computed again": """
        swap-space= disable-hybrid-kv-cache-manager prefix-caching-hash-algo= calculate-kv-scales
        kv-offloading-backend=
    """,
    "workers always run under Ray, and --ray-address joins a cluster of your own": """
        distributed-executor-backend= data-parallel-backend= worker-use-ray
    """,
    "requests are always served by `priority`, and then by arrival": "scheduling-policy=",
    "a trace always has every stage of its request": "collect-detailed-traces=...",
    "one router serves the API, and `kvferry router` adds more": "api-server-count=",
    "a request's own seed decides its answer, and one without gets a random seed": "seed=",
    "grammars are always enforced by llguidance": """
        structured-outputs-config= guided-decoding-backend=
    """,
    "each rank reads only its own part of the weights": """
        safetensors-load-strategy= model-loader-extra-config= max-parallel-loading-workers=
        use-tqdm-on-load ignore-patterns=...
    """,
    "the log has one line for each request, with none of its text": """
        disable-log-requests enable-log-requests enable-log-outputs disable-log-stats max-log-len=
        disable-uvicorn-access-log disable-access-log-for-endpoints= uvicorn-log-level= log-level=
    """,
    "replies always carry a request id, and usage always counts cached tokens": """
        enable-request-id-headers enable-prompt-tokens-details
    """,
    "there are no routes to put a worker to sleep, or to document the API": """
        enable-sleep-mode disable-fastapi-docs
    """,
    "pages from --allowed-origins may use every route but the admin ones, with any header": """
        allowed-methods= allowed-headers=
    """,
    "only text is served": """
        language-model-only limit-mm-per-prompt= mm-encoder-tp-mode= mm-encoder-attn-backend=
        mm-processor-cache-gb= mm-processor-cache-type= mm-processor-kwargs= media-io-kwargs=
        allowed-local-media-path= allowed-media-domains=... disable-chunked-mm-input
        skip-mm-profiling
    """,
}
# To ignore these would change what is served, or where. Each key says what to use instead.
_UNSUPPORTED = {
    "use --tensor-parallel-size, whose ranks may span nodes": """
        pipeline-parallel-size= decode-context-parallel-size= prefill-context-parallel-size=
    """,
    "start Ray on every node, and run kvferry once, with --ray-address": """
        nnodes= node-rank= master-addr= master-port= headless data-parallel-size-local=
        data-parallel-address= data-parallel-rpc-port= data-parallel-rank= data-parallel-start-rank=
        data-parallel-hybrid-lb data-parallel-external-lb
    """,
    "one command starts both pools, with --prefill N --decode N, and --transport joins them": """
        kv-transfer-config= kv-events-config=
    """,
    "give the pool's size in tokens, with --kv-cache-tokens": """
        kv-cache-memory-bytes= num-gpu-blocks-override=
    """,
    "weights stay on the GPU, so use --tensor-parallel-size or --quantization fp8": """
        cpu-offload-gb=
    """,
    "make the change in config.json, in a local copy of the model": """
        hf-overrides= hf-config-path= rope-scaling= rope-theta= disable-sliding-window
    """,
    "send the sampling settings in each request, or put them in generation_config.json": """
        generation-config= override-generation-config=
    """,
    "merge the adapter into the model, and serve the result": """
        enable-lora lora-modules=... max-loras= max-lora-rank= max-cpu-loras=
    """,
    "set the variable HF_HUB_CACHE": "download-dir=",
    "set the variable HF_TOKEN": "hf-token=...",
    "set CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES": "device-ids=",
    "put a proxy or an ingress in front of --host and --port": """
        ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= root-path= uds= middleware=
    """,
    "no plugin is loaded, so choose a built-in --tool-call-parser or --reasoning-parser": """
        tool-parser-plugin= reasoning-parser-plugin=
    """,
    "no plugin is loaded, so send logit_bias or structured_outputs in the request": """
        logits-processors=...
    """,
    "tools run in the client, so declare them in each request": "tool-server=",
    "only text is generated, so keep other tasks on vLLM": "runner= task= convert= omni",
    "a request may ask for up to 20 logprobs, from before penalties and temperature": """
        max-logprobs= logprobs-mode=
    """,
}
# With these values, an unsupported flag asks for nothing that kvferry does not do.
HARMLESS_VALUES = {
    "pipeline-parallel-size": ["1"],
    "decode-context-parallel-size": ["1"],
    "prefill-context-parallel-size": ["1"],
    "nnodes": ["1"],
    "node-rank": ["0"],
    "cpu-offload-gb": ["0"],
    "generation-config": ["auto"],
    "runner": ["auto", "generate"],
    "task": ["auto", "generate"],
    "convert": ["auto", "none"],
    "max-logprobs": [str(count) for count in range(21)],
    "logprobs-mode": ["raw_logprobs"],
}
# For each shared flag, this maps vLLM's values to kvferry's. None means the flag's default.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv-cache-dtype": {
        "fp8_e4m3": "fp8",
        "fp8_e5m2": "fp8",
        "fp8_ds_mla": "fp8",
        "bfloat16": "auto",
    },
    "load-format": dict.fromkeys(
        ["hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral"],
        "auto",
    ),
    "max-model-len": {"auto": None, "-1": None},
    "quantization": dict.fromkeys(
        ["compressed-tensors", "deepseek_v4_fp8", "mxfp4", "none", "quark"]
    ),
    "reasoning-parser": dict.fromkeys(
        ["qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"], "think"
    )
    | {"openai_gptoss": None},
    "tool-call-parser": {
        "qwen3_xml": "qwen3_coder",
        "qwen3_json": "hermes",
        "llama4_json": "llama3_json",
        "glm45": "glm47",
        "openai": None,
    },
}
ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    "--tp": "--tensor-parallel-size",
    "--dp": "--data-parallel-size",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}

Fate = Literal["translated", "unneeded", "unsupported"]


class VllmFlag(NamedTuple):
    """A flag that vLLM has and kvferry does not."""

    takes: Literal["nothing", "one", "several"]
    fate: Fate
    remark: str


def _flags(fate: Fate, names_by_remark: dict[str, str]) -> dict[str, VllmFlag]:
    flags = {}
    for remark, entries in names_by_remark.items():
        for entry in entries.split():
            name, equals, dots = entry.partition("=")
            flags[name] = VllmFlag(
                "several" if dots else "one" if equals else "nothing", fate, remark
            )
    return flags


FLAGS = (
    _flags("translated", {"": _TRANSLATED})
    | _flags("unneeded", _UNNEEDED)
    | _flags("unsupported", _UNSUPPORTED)
)
