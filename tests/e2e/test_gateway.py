"""The gateway keeps clients waiting while there is no server.

TINKERD_OUTAGE sets how many seconds the first test's outage lasts.
"""

import os
import time

import httpx
import pytest
import tinker

from support.data import random_data, same_bits
from support.gateway import gateway
from support.runs import Run, sample
from support.waiting import in_background

OUTAGE = float(os.environ.get("TINKERD_OUTAGE", 22))  # long enough for the gateway to stop holding and answer


@pytest.mark.timeout(300 + OUTAGE)
def test_every_kind_of_call_outlasts_an_outage_and_a_move(shared, private):
    server = private()
    with gateway(server.state) as address:
        assert httpx.get(f"{address[0]}/api/v1/healthz", trust_env=False).status_code == 503
        server.url, server.key = address
        early = in_background(Run, server)
        server.start()
        run, server.url = early.result().train(1), address[0]
        saver, sampler, service = Run(server), run.sampler(), server.client()
        service.get_server_capabilities()
        polled = [run.client.forward_backward(random_data(2, [600] * 20), "cross_entropy") for _ in range(3)]
        polled[0].result()
        server.kill()

        calls = [
            lambda: run.step(),
            lambda: saver.client.save_state("during").result(),
            lambda: sample(sampler, [1, 2], max_tokens=3),
            lambda: service.create_lora_training_client(server.model).result(),
            lambda: service.create_sampling_client(base_model=server.model).result(),
            lambda: (
                tinker.ServiceClient(base_url=address[0], api_key=address[1])
                .create_lora_training_client(server.model)
                .result()
            ),
        ]
        waiting = [in_background(call) for call in calls]
        time.sleep(OUTAGE)
        assert not [each.result() for each in waiting if each.done()]
        server.options += ["--host", "127.0.0.2"]
        server.start()
        for each in [*waiting, *polled]:
            each.result()

        expected = Run(shared()).train(1)
        for _ in polled:
            expected.backward(random_data(2, [600] * 20))
        expected.step()
        assert same_bits(run.probe(), expected.probe())


def test_it_passes_large_bodies_and_many_polls_and_asks_for_the_key(shared):
    server = shared()
    with gateway(server.state) as (url, key):
        assert httpx.post(f"{url}/api/v1/create_session", json={}, trust_env=False).status_code == 401
        with tinker.ServiceClient(base_url=url, api_key=key) as service:
            run = Run(server, service.create_lora_training_client(server.model).result())
            data = random_data(1, [600] * 200)
            assert same_bits(run.forward(data)[-3:], run.forward(data[-3:]))
            sampler, parameters = run.sampler(), tinker.SamplingParams(max_tokens=4, temperature=0)
            futures = [sampler.sample(tinker.ModelInput.from_ints([1]), 1, parameters) for _ in range(300)]
            assert len({tuple(future.result().sequences[0].tokens) for future in futures}) == 1
