"""Clients that each sample with an API key of their own, and so are tenants of their own."""

import tinker

from support.data import random_tokens
from support.raw import Raw


def numbers_of(result):
    """Returns all of a sample's result that must not depend on what else the server does."""
    completions = [(each.tokens, each.logprobs, each.topk_logprobs) for each in result.sequences]
    return result.prompt_logprobs, result.topk_prompt_logprobs, completions


class Key(Raw):
    """A client that sends no heartbeats, and polls only when it is told to."""

    def __init__(self, server, name):
        super().__init__(server, server.add_key(name))
        self.server, self.name = server, name

    def create_sampler(self):
        """Returns a new session, and the fields by which a request names a sampler in it."""
        session = self.call("create_session")["session_id"]
        new = {"session_id": session, "sampling_session_seq_id": 0, "base_model": self.model}
        return session, {"sampling_session_id": self.call("create_sampling_session", **new)["sampling_session_id"]}

    def submit(self, prompt, count=1, tokens=1, stop=(), **fields):
        parameters = {"max_tokens": tokens, "stop": list(stop), "seed": 1}
        body = {"prompt": {"chunks": [{"tokens": prompt}]}, "num_samples": count, "sampling_params": parameters}
        return {"request_id": self.call("asample", base_model=self.model, **body, **fields)["request_id"]}

    def completions(self, future):
        return [(each.tokens, each.logprobs) for each in self.result(future, tinker.SampleResponse).sequences]

    def answer(self, future):
        return numbers_of(self.result(future, tinker.SampleResponse))

    def cancel(self, futures):
        for future in futures:
            self.call("cancel_future", **future)

    def counts(self):
        return next(each for each in self.server.status()["tenants"] if each["name"] == self.name)

    def unfinished(self):
        return self.counts()["queued_samples"]


def random_request(rng):
    """Returns the arguments of Key.submit. The prompts share prefixes, and the longest need much of a small cache."""
    length = rng.choice([1, 2, 32, 33, 65, 200, 420])
    request = {"prompt": random_tokens(rng.randrange(3), 420)[:length], "count": rng.choice([1, 2, 5])}
    request |= {"tokens": rng.choice([1, 5, 40]), "topk_sample_logprobs": rng.choice([0, 2])}
    if length > 1 and rng.random() < 0.6:
        request |= {"prompt_logprobs": True, "prompt_logprobs_last_n": rng.randint(1, length - 1)}
        request |= {"topk_prompt_logprobs": rng.choice([0, 3])}
    return request
