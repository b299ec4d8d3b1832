"""Writes the dashboards beside this file: `python deploy/grafana/build.py`."""

from collections.abc import Sequence
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import StackingMode, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(name: str, matcher: str = "") -> str:
    return f'kvferry_{name}{{cluster="$cluster"{"," * bool(matcher)}{matcher}}}'


def level(name: str, by: str = "", matcher: str = "", how: str = "sum") -> str:
    return f"{how}{f' by ({by}) ' if by else ''}({series(name, matcher)})"


def rate(name: str, by: str = "", matcher: str = "", how: str = "sum") -> str:
    return f"{how}{f' by ({by}) ' if by else ''}(rate({series(name, matcher)}[$__rate_interval]))"


def per_minute(name: str, by: str = "", how: str = "sum") -> str:
    return f"60 * {rate(name, by, how=how)}"


def quantiles(name: str) -> dict[str, str]:
    buckets = rate(f"router_{name}_seconds_bucket", "le")
    return {f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 95, 99)}


def panel(
    title: str, unit: str, description: str, queries: dict[str, str], stacked: bool = False
) -> timeseries.Panel:
    """Build a time-series panel. `queries` maps each legend to its query."""
    built = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .min(0)
        .span(8)
        .height(8)
        .fill_opacity(40 if stacked else 5)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
        .stacking(
            common.StackingConfig().mode(StackingMode.NORMAL if stacked else StackingMode.NONE)
        )
    )
    for letter, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return built


def overview() -> list[timeseries.Panel]:
    stage = "router_first_token_stage_seconds"
    return [
        panel(
            "Requests",
            "reqps",
            "By status. With 499 the client left.",
            {
                "{{status}}": rate(
                    "router_requests_total", "status", 'route=~".*(completions|responses|messages)"'
                )
            },
            stacked=True,
        ),
        panel(
            "Throughput",
            "suffix: tok/s",
            "Prompt tokens that were found in a cache are not computed.",
            {
                "generated": rate("worker_tokens_generated_total"),
                "prompt, computed": rate("worker_prompt_tokens_computed_total"),
            },
        ),
        panel(
            "Prompts in the routers",
            "short",
            "Prompts wait while no pair of workers has room.",
            {
                "waiting": level("router_num_requests_waiting"),
                "running": level("router_num_requests_running"),
            },
        ),
        panel("Time to first token", "s", "From arrival.", quantiles("time_to_first_token")),
        panel(
            "Time to first token, by stage",
            "s",
            "Means. Transfer is only the part that computing did not hide.",
            {"{{stage}}": f"{rate(f'{stage}_sum', 'stage')} / {rate(f'{stage}_count', 'stage')}"},
            stacked=True,
        ),
        panel(
            "Inter-token time",
            "s",
            "The tokens of one step arrive together, and count once.",
            quantiles("inter_token_latency"),
        ),
        panel("Request latency", "s", "To the last token.", quantiles("e2e_request_latency")),
        panel(
            "Workers",
            "short",
            "As the controller lists them.",
            {"{{role}} {{state}}": level("router_cluster_workers", "role, state", how="max")},
            stacked=True,
        ),
        panel(
            "Recoveries a minute",
            "short",
            "Clients see none of these, except as a pause.",
            {
                "restarts of {{role}}": per_minute("router_worker_restarts_total", "role", "max"),
                "retries": per_minute("router_retries_total"),
                "migrations": per_minute("router_migrations_total"),
                "fallbacks": per_minute("router_fallbacks_total"),
            },
        ),
    ]


def pools() -> list[timeseries.Panel]:
    held = level("worker_pages", "instance", 'state="held"')
    pages = [
        panel(
            f"Pages of the {role} pool",
            "short",
            "Cached pages are given up when they are needed. Held ones are not.",
            {"{{state}}": level("worker_pages", "state", f'role="{role}"')},
            stacked=True,
        )
        for role in ("prefill", "decode")
    ]
    drafts, steps = rate("worker_accepted_drafts_total"), rate("worker_drafted_steps_total")
    by_position = rate("worker_accepted_drafts_per_pos_total", "position")
    return [
        *pages,
        panel(
            "Share of pages held",
            "percentunit",
            "By requests, transfers and quarantine. Near 100%, sequences are preempted.",
            {"{{instance}}": f"{held} / {level('worker_pages', 'instance')}"},
        ),
        panel(
            "Sequences",
            "short",
            "In the workers' own schedulers.",
            {"{{role}} {{state}}": level("worker_sequences", "role, state")},
        ),
        panel(
            "Busy time",
            "percentunit",
            "The share of time with sequences to compute.",
            {"{{instance}}": rate("worker_busy_seconds_total", "instance")},
        ),
        panel(
            "Preemptions a minute",
            "short",
            "Sequences that gave up their pages, and are computed again.",
            {"{{role}}": per_minute("worker_preemptions_total", "role")},
        ),
        panel(
            "Accepted length",
            "short",
            "Tokens from a step with drafts. Empty without --speculative-tokens.",
            {"tokens": f"1 + {drafts} / {steps}"},
        ),
        panel(
            "Acceptance by position",
            "percentunit",
            "The share of steps with drafts that accepted their first, their second, and so on.",
            {"draft {{position}}": f"{by_position} / scalar({steps})"},
        ),
        panel(
            "Tokens generated",
            "suffix: tok/s",
            "Uneven lines mean uneven placement.",
            {"{{instance}}": rate("worker_tokens_generated_total", "instance", 'role="decode"')},
        ),
    ]


def prefix_cache() -> list[timeseries.Panel]:
    cached, asked = rate("router_cached_tokens_total"), rate("router_prompt_tokens_total")
    computed = "router_computed_tokens_total"
    again = rate(computed, matcher='reason!="new"')
    found, served = (rate(f"worker_{n}_tokens_total", "instance") for n in ("cached", "prompt"))
    panels = [
        panel(
            "Hit rate",
            "percentunit",
            "Shares of all prompt tokens. What is computed again could have been a hit.",
            {
                "hits": f"{cached} / {asked}",
                "computed again": f"{again} / ({cached} + {rate(computed)})",
            },
        ),
        panel(
            "Computed tokens, by reason",
            "suffix: tok/s",
            "Why no cache served them. All but the new ones had been computed before.",
            {"{{reason}}": rate(computed, "reason")},
            stacked=True,
        ),
        panel(
            "Hit rate, by worker",
            "percentunit",
            "A decode worker counts all of its prompts, and a prefill worker those sent to it.",
            {"{{instance}}": f"{found} / {served}"},
        ),
        panel(
            "Where prompts are computed",
            "reqps",
            "Without --min-remote-tokens, a decode worker computes those that cost less there.",
            {"{{role}}": rate("router_computed_prompts_total", "role")},
            stacked=True,
        ),
    ]
    return [each.span(6) for each in panels]


def token_sources() -> list[timeseries.Panel]:
    fetches, reloads = rate("worker_fetches_total"), rate("worker_reloads_total")
    panels = [
        panel(
            "Prompt tokens, by source",
            "suffix: tok/s",
            "As the worker that computes each prompt counts them.",
            {
                "its own pool": rate("worker_device_hit_tokens_total"),
                "its host memory": rate("worker_reloaded_tokens_total"),
                "another worker": rate("worker_fetched_tokens_total"),
                "computed": rate("worker_prompt_tokens_computed_total"),
            },
            stacked=True,
        ),
        panel(
            "Bytes moved",
            "Bps",
            "Handoffs are on the transport's dashboard.",
            {
                "fetched": rate("worker_fetched_bytes_total"),
                "reloaded": rate("worker_reloaded_bytes_total"),
                "offloaded": rate("worker_offloaded_bytes_total"),
            },
        ),
        panel(
            "Wait for a prefix",
            "s",
            "Means, until the pages are verified. A pair's first fetch includes the pairing.",
            {
                "fetch": f"{rate('worker_fetch_seconds_total')} / {fetches}",
                "reload": f"{rate('worker_reload_seconds_total')} / {reloads}",
            },
        ),
        panel(
            "Attempts a minute",
            "short",
            "After a failure, the tokens are computed.",
            {
                "fetches": f"60 * {fetches}",
                "failed fetches": per_minute("worker_fetch_failures_total"),
                "reloads": f"60 * {reloads}",
                "failed reloads": per_minute("worker_reload_failures_total"),
            },
        ),
    ]
    adopted = panel(
        "Tokens kept through drains",
        "suffix: tok/s",
        "Taken over from the caches of draining workers. They count as fetched bytes too.",
        {"adopted": rate("worker_adopted_tokens_total")},
    )
    return [*(each.span(5) for each in panels), adopted.span(4)]


def transport() -> list[timeseries.Panel]:
    written = rate("worker_written_bytes_total", "transport")
    waited, handoffs = rate("worker_transfer_seconds_total"), rate("worker_handoffs_total")
    return [
        panel("KV bytes written", "Bps", "Over all pairs.", {"{{transport}}": written}),
        panel(
            "Speed of a link",
            "Bps",
            "While it has a write in flight, so empty without handoffs. Small writes are slower.",
            {"{{transport}}": f"{written} / {rate('worker_write_seconds_total', 'transport')}"},
        ),
        panel(
            "Wait for a transfer",
            "s",
            "From a prompt's last step until its pages are verified. Empty without handoffs.",
            {"mean": f"{waited} / {handoffs}"},
        ),
        panel(
            "Handoffs",
            "ops",
            "Received and verified. A prompt that its decode worker computes needs none.",
            {"handoffs": handoffs},
        ),
        panel(
            "Failures a minute",
            "short",
            "No token is computed from pages that failed.",
            {
                "handoffs": per_minute("worker_handoff_failures_total"),
                "checksums": per_minute("worker_checksum_failures_total"),
                "refused frames": per_minute("worker_refused_frames_total"),
            },
        ),
        panel(
            "Pairs",
            "short",
            "As decode workers see them. Only proven pairs carry traffic.",
            {
                "{{transport}}": level("worker_healthy_pairs", "transport", 'role="decode"'),
                "down": level("worker_unhealthy_pairs", matcher='role="decode"'),
            },
        ),
        panel(
            "Registered regions",
            "short",
            "Of the pool, with the RDMA NIC. Other transports register none.",
            {"{{instance}}": level("worker_transport_regions", "instance")},
        ),
        panel(
            "Largest region",
            "bytes",
            "It must stay within the NIC's limit.",
            {"bytes": level("worker_transport_region_bytes", how="max")},
        ),
        panel(
            "KV bytes received",
            "Bps",
            "Verified, by each decode worker.",
            {"{{instance}}": rate("worker_kv_bytes_received_total", "instance", 'role="decode"')},
        ),
    ]


def render(name: str, title: str, panels: Sequence[timeseries.Panel | dashboard.Row]) -> str:
    board = (
        dashboard.Dashboard(f"kvferry: {title}")
        .uid(f"kvferry-{name}")
        .tags(["kvferry"])
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("kvferry")
            .type(DashboardLinkType.DASHBOARDS)
            .tags(["kvferry"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(
            dashboard.QueryVariable("cluster")
            .datasource(SOURCE)
            .query("label_values(kvferry_router_ready, cluster)")
            .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        )
    )
    for number, each in enumerate(panels, 1):
        if isinstance(each, dashboard.Row):
            board.with_row(each.id(number))
        else:
            board.with_panel(each.id(number))
    return JSONEncoder(sort_keys=True, indent=2).encode(board.build()) + "\n"


def dashboards() -> dict[str, str]:
    """Return each dashboard's JSON by its file name."""
    cache: list[timeseries.Panel | dashboard.Row] = [dashboard.Row("Prefix cache"), *prefix_cache()]
    cache += [dashboard.Row("Sources of tokens"), *token_sources()]
    return {
        "overview.json": render("overview", "service overview", overview()),
        "pools.json": render("pools", "pools and cache", [*pools(), *cache]),
        "transport.json": render("transport", "transport", transport()),
    }


if __name__ == "__main__":
    for file_name, text in dashboards().items():
        Path(__file__).with_name(file_name).write_text(text)
