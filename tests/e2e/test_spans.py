"""Each rule about provenance spans is checked, and a request that breaks one changes nothing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tinker

from support.data import LOSSES, datum, random_tokens
from support.raw import Raw, training_message
from support.rollouts import Policy, failure_of, roll_out
from support.servers import HEAD, grows_less_than

PROMPT = random_tokens(0, 6)


@pytest.fixture
def case(shared):
    """A run, and rollouts of 6 + 9 tokens: two that are recorded, one that is not, and one of another session."""
    run = Policy(shared())
    one, other = roll_out(run.recording_sampler, PROMPT, 2)
    return SimpleNamespace(
        run=run,
        one=one,
        other=other,
        unrecorded=lambda: roll_out(run.sampler(), PROMPT)[0],
        foreign=lambda: roll_out(Policy(shared()).recording_sampler, PROMPT)[0],
    )


def on_input(rollout, *spans):
    return replace(rollout.datum(), model_input_spans=list(spans))


def on_targets(rollout, *spans, advantages=1):
    return replace(rollout.datum(advantages), loss_fn_input_spans=list(spans))


def renamed(rollout, name):
    return replace(rollout, id=name).datum()


def with_advantage_in_prompt(rollout):
    bad = rollout.datum()
    advantages = tinker.TensorData.from_numpy(np.ones(14, np.float32))
    return replace(bad, loss_fn_inputs=bad.loss_fn_inputs | {"advantages": advantages})


def whole_on_input(rollout, last_token):
    """The input has all of the sampled tokens, as it has in an earlier turn."""
    tokens = rollout.prompt + rollout.tokens[:-1] + [last_token]
    spans = [rollout.prompt_span(5, 1), rollout.sampled_span(9), rollout.prompt_span(1)]
    return datum(
        tokens, rollout.prompt[1:] + rollout.tokens + [1], advantages=np.zeros(15), logprobs=np.zeros(15)
    ).with_provenance([rollout.prompt_span(6), rollout.sampled_span(9)], spans)


# Each is a function that makes a datum, and a part of the error.
RULES_OF_EVERY_LOSS = {
    "input not covered": (
        lambda c: on_input(c.one, c.one.prompt_span(6)),
        "model_input_spans: the spans cover 6 of the datum's 14 positions",
    ),
    "targets not covered": (
        lambda c: on_targets(c.one, c.one.sampled_span(9)),
        "loss_fn_input_spans: the spans cover 9 of the datum's 14 positions",
    ),
    "too much covered": (
        lambda c: on_input(c.one, *c.one.input_spans(), c.one.sampled_span(2**63 - 1)),
        "the spans cover more than the datum's 14 positions",
    ),
    "beyond the prompt": (
        lambda c: on_input(c.one, c.one.prompt_span(6, 1), c.one.sampled_span(8)),
        "its offset 1 and length 6 do not fit the sequence's 6 prompt tokens",
    ),
    "beyond the sampled tokens": (
        lambda c: on_input(c.one, c.one.prompt_span(6), c.one.sampled_span(8, 2**63 - 1)),
        "and length 8 do not fit the sequence's 9 sampled tokens",
    ),
    "another prompt": (
        lambda c: replace(c.one, prompt=[*PROMPT[:5], 0]).datum(),
        "it covers all of the sequence's prompt tokens, but the datum has other tokens there",
    ),
    "other targets": (
        lambda c: renamed(c.one, c.other.id),
        "it covers all of the sequence's sampled tokens, but the datum has other tokens there",
    ),
    "other sampled tokens in the input": (
        lambda c: whole_on_input(c.one, c.one.tokens[-1] ^ 1),
        "it covers all of the sequence's sampled tokens, but the datum has other tokens there",
    ),
    "other targets without a record": (
        lambda c: renamed(c.other, c.unrecorded().id),
        "it covers all of the sequence's sampled tokens, but the datum has other tokens there",
    ),
    "another session": (lambda c: c.foreign().datum(), "the sequence belongs to another session"),
    "not an id": (lambda c: renamed(c.one, "seq-1"), "that is not the sequence_id of a sampled sequence"),
    "no such completion": (lambda c: renamed(c.one, c.one.id[:-1] + "2"), "no such sequence has been sampled"),
    "no such sample": (lambda c: renamed(c.one, c.one.id[:-2] + "7:0"), "no such sequence has been sampled"),
}

RULES_OF_STABLE_REINFORCE = {
    "no spans": (
        lambda c: replace(c.one.datum(), model_input_spans=None, loss_fn_input_spans=None),
        "stable_reinforce needs both model_input_spans and loss_fn_input_spans",
    ),
    "no spans on the input": (lambda c: on_input(c.one), "needs both model_input_spans and loss_fn_input_spans"),
    "no sampled span": (
        lambda c: on_targets(c.one, *[c.one.prompt_span(2)] * 7, advantages=0),
        "stable_reinforce needs at least one sampled span",
    ),
    "part of a sequence": (
        lambda c: on_targets(c.one, c.one.prompt_span(5, 1), c.one.sampled_span(4), c.one.sampled_span(5, 4)),
        "stable_reinforce needs each sampled span of the targets to cover its whole sequence",
    ),
    "an advantage outside sampled spans": (
        lambda c: with_advantage_in_prompt(c.one),
        "the advantage at position 0 is not zero, so stable_reinforce needs that target to lie in a sampled span",
    ),
    "an advantage without a record": (
        lambda c: c.unrecorded().datum(),
        "needs the sequence's record, but it was sampled without record_stability_info=True",
    ),
}


def assert_refused(case, rules, losses):
    """Each bad datum follows a good one, and all of them come between a request and its step."""
    run, good = case.run, case.other.datum(-1)
    run.backward([good], "stable_reinforce")
    expected = run.take_gradient()
    assert expected.any()
    make, message = rules
    bad = make(case)
    run.backward([good], "stable_reinforce")
    for loss in losses:
        error = failure_of(run.client.forward_backward([good, bad], loss))
        assert "datum 1: " in error
        assert message in error
    assert np.array_equal(run.take_gradient(), expected)
    return bad


@pytest.mark.parametrize("rule", RULES_OF_EVERY_LOSS)
def test_a_broken_rule_is_refused_by_name_and_leaves_the_gradient_alone(case, rule):
    assert_refused(case, RULES_OF_EVERY_LOSS[rule], ["stable_reinforce", "importance_sampling"])


@pytest.mark.parametrize("rule", RULES_OF_STABLE_REINFORCE)
def test_so_is_a_rule_of_stable_reinforce_which_other_losses_do_not_have(case, rule):
    bad = assert_refused(case, RULES_OF_STABLE_REINFORCE[rule], ["stable_reinforce"])
    case.run.backward([bad], "importance_sampling")


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_checks_spans_and_gives_the_same_result_with_them(case, loss):
    inputs = {"weights": np.ones(14), "sequence_ratio_mask": np.ones(14)}
    spanned = case.unrecorded().datum(**inputs)
    plain = replace(spanned, model_input_spans=None, loss_fn_input_spans=None)
    assert case.run.backward([spanned], loss).metrics == case.run.backward([plain], loss).metrics
    wrong = replace(case.one, id=case.other.id).datum(**inputs)
    assert "the datum has other tokens" in failure_of(case.run.client.forward(data=[wrong], loss_fn=loss))


def test_what_the_rules_allow_is_accepted(case):
    one, run = case.one, case.run
    split = on_input(one, one.prompt_span(0), one.prompt_span(2), one.prompt_span(4, 2), one.sampled_span(8))
    (single,) = roll_out(run.recording_sampler, [5], max_tokens=1)
    data = [split, single.datum(), case.unrecorded().datum(0), whole_on_input(one, one.tokens[-1])]
    assert np.isfinite(run.backward(data, "stable_reinforce").metrics["loss:sum"])
    rows = datum((one.prompt + one.tokens)[:-1], np.ones((14, 3)), weights=np.ones((14, 3)))
    assert run.backward([rows.with_provenance(one.input_spans(), one.target_spans())]).metrics["loss:sum"] > 0


def test_spans_that_the_sdk_would_not_send_are_refused(case, shared):
    def negative(span):
        span.prompt_tokens.offset = -1

    with Raw(shared()) as raw:
        for change, message in (
            (negative, "span 0 has a negative offset"),
            (lambda span: span.Clear(), "no known kind"),
        ):
            request = training_message(case.run.client.model_id, 0, [case.one.datum(weights=np.ones(14))])
            change(request.data[0].model_input_spans[0])
            assert message in raw.result(raw.send_training(request.SerializeToString()).json())["error"]


@pytest.mark.parametrize("excess", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_request_may_need_only_so_many_summaries(private, excess):
    with private() as server, Raw(server) as raw:
        run = Policy(server)
        (rollout,) = roll_out(run.recording_sampler, [5], max_tokens=512)
        request = training_message(run.client.model_id, 0, [rollout.datum()])
        request.loss_fn = "stable_reinforce"
        alone = raw.result(raw.send_training(request.SerializeToString()).json()).metrics["loss:sum"]
        request.data.extend([request.data[0]] * (2**21 // 512 - 1))
        request.data.extend(training_message("", 0, [rollout.datum(np.arange(512) < excess)]).data)
        with grows_less_than(server, HEAD, 200 * 2**20 if excess else 1584 * 2**20):
            result = raw.result(raw.send_training(request.SerializeToString()).json())
        if excess:
            assert "one request may have 2097152 targets whose advantage is not zero" in result["error"]
        else:
            assert result.metrics["loss:sum"] == pytest.approx(alone * 2**21 / 512)
