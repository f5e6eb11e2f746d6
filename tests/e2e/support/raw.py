"""The API over plain HTTP, for what the SDK would never send."""

import httpx
from tinker import types
from tinker.proto import request_conv, response_conv

from lib.plain_http import PROTOBUF
from support.runs import PROPORTIONAL_ADAM


class Raw(httpx.Client):
    def __init__(self, server, key=None):
        super().__init__(
            base_url=f"{server.url}/api/v1/", headers={"X-API-Key": key or server.key}, timeout=60, trust_env=False
        )
        self.model = server.model

    def call(self, route, **body):
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def poll(self, future):
        return self.post("retrieve_future", json=future, headers={"Accept": f"{PROTOBUF}, application/json"})

    def result(self, future, kind=types.ForwardBackwardOutput):
        while (response := self.poll(future)).status_code == 408:
            pass
        assert response.status_code == 200, response.text
        return self.parse(response, kind)

    @staticmethod
    def parse(response, kind):
        if response.headers["content-type"] == PROTOBUF:
            return response_conv.deserialize_proto_response(response.content, kind)
        return response.json()

    def create_run(self, seed=1, **fields):
        """Its session sends no heartbeats."""
        session = self.call("create_session", tags=[])["session_id"]
        lora = {"rank": 5, "seed": seed}
        return self.result(
            self.call(
                "create_model", session_id=session, model_seq_id=0, base_model=self.model, lora_config=lora, **fields
            )
        )["model_id"]

    def send_training(self, content):
        return self.post("forward_backward", content=content, headers={"Content-Type": PROTOBUF})

    def train(self, run, seq_id, data, loss="cross_entropy"):
        return self.send_training(training_message(run, seq_id, data, loss).SerializeToString()).json()

    def step(self, run, seq_id):
        return self.call("optim_step", model_id=run, seq_id=seq_id, adam_params=PROPORTIONAL_ADAM)

    def gradient_norm(self, run, seq_id):
        return self.result(self.step(run, seq_id))["metrics"]["unclipped_grad_l2:mean"]


def training_message(run, seq_id, data, loss="cross_entropy"):
    batch = types.ForwardBackwardInput(data=data, loss_fn=loss, loss_fn_config=None)
    request = types.ForwardBackwardRequest(forward_backward_input=batch, model_id=run, seq_id=seq_id)
    return request_conv.forward_backward_request_to_proto(request)
