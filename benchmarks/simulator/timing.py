"""How long a simulated step or transfer takes."""

from dataclasses import dataclass

from engine.core.scheduler_output import SchedulerOutput


@dataclass(frozen=True)
class Timing:
    """A linear model. The defaults stand for one of eight DP ranks of DeepSeek-V4-Flash.

    They are H100 figures for its first 8 layers, before tuning, scaled to all 43.
    The network's rate is that of one 400 Gbit/s NIC and the host's that of PCIe 5, and
    neither was measured.
    """

    step_s: float = 0.014
    decode_token_s: float = 0.24e-3
    prompt_token_s: float = 90e-6
    context_token_s: float = 0.33e-9  # Each prompt token pays this for each token before it.
    transfer_s: float = 2e-3
    bytes_per_s: float = 40e9
    host_bytes_per_s: float = 40e9
    checksum_s: float = 0.2e-3

    def step(self, plan: SchedulerOutput) -> float:
        chunks = zip(plan.starts[plan.decodes :], plan.counts[plan.decodes :], strict=True)
        prompts = sum(
            count * (self.prompt_token_s + self.context_token_s * (start + count / 2))
            for start, count in chunks
        )
        return self.step_s + plan.decodes * self.decode_token_s + prompts

    def transfer(self, nbytes: int) -> float:
        return self.transfer_s + nbytes / self.bytes_per_s

    def host_copy(self, nbytes: int) -> float:
        return self.checksum_s + nbytes / self.host_bytes_per_s
