"""Turns vLLM's settings into kvferry's, and notes each difference for the log."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from engine.model_files import read_json
from kvferry.from_vllm.catalog import FLAGS, HARMLESS_VALUES, VALUES
from protocol.cluster import ROLES, ClusterConfig, Positive, SecondsOrZero, problem_in
from protocol.errors import ConfigError

_SPECULATIVE_METHODS = {"dspark": "dspark"} | dict.fromkeys(
    ("ngram", "ngram_gpu", "suffix"), "ngram"
)


class _SpeculativeConfig(msgspec.Struct):
    """The keys of --speculative-config that matter here. The others tune vLLM's own drafters."""

    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=16)] = 1


def find_flag(written: str) -> str | None:
    """Return the name in FLAGS that a flag or a key stands for. A switch may begin with `no-`."""
    name = written.replace("_", "-")
    if name in FLAGS:
        return name
    name = name.removeprefix("no-")
    return name if name in FLAGS and FLAGS[name].takes == "nothing" else None


class Translation:
    """Translates what one command was given, on its command line and in its config file."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._sizes = {"tp": 1, "dp": 1}
        self._drafts = 0  # --speculative-config asked for this many.

    def respell(self, name: str, value: str) -> str | None:
        """Return kvferry's word for the value of a flag that both have, or None for its default."""
        ours = VALUES.get(name, {}).get(value.lower(), value)
        if ours != value:
            self.notes.append(f"--{name} {value} is {ours or 'the default'} here")
        return ours

    def settings(self, name: str, value: str) -> dict[str, Any]:
        """Return the settings for one of FLAGS. A switch's value is "true" or "false"."""
        flag = FLAGS[name]
        if flag.takes == "nothing" and value == "false":
            if flag.fate == "unneeded":
                self.notes.append(f"--no-{name} has no effect: {flag.remark}")
            return {}
        if flag.fate == "translated":
            try:
                return self._translate(name, value)
            except msgspec.DecodeError as error:
                raise ConfigError(f"--{name}: {problem_in(error)}") from None
        # No message repeats the value, which may be a token.
        if flag.fate == "unneeded":
            self.notes.append(f"--{name} is not needed: {flag.remark}")
        elif value in HARMLESS_VALUES.get(name, ()):
            self.notes.append(f"--{name} {value} is not needed")
        else:
            raise ConfigError(f"vLLM's --{name} is not supported: {flag.remark}")
        return {}

    def fit(self, config: ClusterConfig, folder: Path) -> ClusterConfig:
        """Finish the translations that depend on the model in `folder`."""
        model = read_json(folder / "config.json")
        return self._fit_drafts(self._fit_sizes(config, model), model)

    def _fit_sizes(self, config: ClusterConfig, model: dict[str, Any]) -> ClusterConfig:
        """As in vLLM, data parallelism over a model with no experts means that many copies."""
        if config.prefill.workers and max(self._sizes.values()) > 1:
            self.notes.append(
                "the parallel sizes apply to the prefill pool and to the decode pool, which each "
                "load the model. With GPUs for only one pool, add --prefill 0"
            )
        size = self._sizes["dp"]
        if size == 1 or (model.get("text_config") or model).get("num_experts_per_tok"):
            return config
        self.notes.append(f"the model has no experts, so DP {size} means {size} times the workers")
        pools = {role: getattr(config, role) for role in ROLES if getattr(config, role).dp == size}
        copies = {role: replace(p, dp=1, workers=p.workers * size) for role, p in pools.items()}
        return replace(config, **copies)

    def _fit_drafts(self, config: ClusterConfig, model: dict[str, Any]) -> ClusterConfig:
        """vLLM's recipes ask for more drafts than DSpark's block has. Fewer give the same text."""
        block = model.get("dspark_block_size")
        if not isinstance(block, int) or config.speculative_method not in (None, "dspark"):
            return config
        if not 0 < block < self._drafts == config.speculative_tokens:
            return config
        self.notes.append(f"the checkpoint's DSpark drafts {block} tokens, and not {self._drafts}")
        return replace(config, speculative_tokens=block)

    def _translate(self, name: str, value: str) -> dict[str, Any]:
        match name:
            case "tensor-parallel-size" | "data-parallel-size":
                key = "tp" if name == "tensor-parallel-size" else "dp"
                self._sizes[key] = _convert(value, Positive)
                return {role: {key: self._sizes[key]} for role in ROLES}
            case "speculative-config":
                return self._speculation(msgspec.json.decode(value, type=_SpeculativeConfig))
            case "max-num-queued-reqs":
                return {"max_queued_requests": _convert(value, Positive)}
            case "shutdown-timeout":
                return {"drain_grace_s": _convert(value, SecondsOrZero)}
            case "no-enable-prefix-caching":
                return {"enable_prefix_caching": False}
        return {name: value}

    def _speculation(self, asked: _SpeculativeConfig) -> dict[str, Any]:
        named, count = asked.method or asked.model, asked.num_speculative_tokens
        self._drafts = count
        if named is None:
            return {"speculative_tokens": count}
        method = "mtp" if named.endswith("mtp") else _SPECULATIVE_METHODS.get(named.strip("[]"))
        if method is None:
            raise ConfigError(
                f"--speculative-config cannot draft with {named}: leave it out, or use the method "
                "dspark or mtp, for a checkpoint that has such a drafter, or ngram"
            )
        self.notes.append(
            f"--speculative-config is --speculative-method {method} --speculative-tokens {count}"
        )
        return {"speculative_method": method, "speculative_tokens": count}


def _convert(text: str, kind: Any) -> Any:
    return msgspec.convert(text.strip(), kind, strict=False)
