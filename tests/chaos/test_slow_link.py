import time

from tests.router.test_real_workers import ask, real_cluster, wait_until_nothing_is_held
from tests.support.oracle import random_prompt
from transport.backends.tcp import TcpLink

DELAY_S = 1.0


def test_a_slow_link_shows_in_the_transfer_stage_and_in_no_other(tiny_model, monkeypatch):
    send = TcpLink._send
    with real_cluster(tiny_model()) as router:
        monkeypatch.setattr(TcpLink, "_send", lambda *write: time.sleep(DELAY_S) or send(*write))
        began = time.monotonic()
        ask(router, random_prompt(60), max_tokens=1)
        whole_s = time.monotonic() - began
        stages = "first_token_stage_seconds_sum"
        assert router.metric(stages, stage="transfer") > DELAY_S / 2
        assert router.metric(stages) <= whole_s  # so no other stage counts the delay too
        wait_until_nothing_is_held(router)
        assert router.workers[1].status().prompt_tokens_computed == 1
        assert router.metric("fallbacks_total") == 0
