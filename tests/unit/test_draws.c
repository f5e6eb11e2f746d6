/* Tests of what a decode job asks of each draw: the tokens that its reasoning budget forces, and its penalties. */
#include "model/sample/outputs.h"
#include "tests/unit/unit.h"

#include <string.h>

/* Tokens are letters here, so that a completion is a string. */
static const struct model_config config = {.vocab_size = 128, .context_length = 4096};
static const int32_t prompt[] = {'p', 'a', 'p'}, closing[] = {'>', '1', '2'};

static struct sampling_params with_budget(int tokens, int32_t opening)
{
    return (struct sampling_params){
        prompt,           COUNT_OF(prompt), .completion_count = 2,
        .max_tokens = 12, .top_p = 1,       .reasoning_budget = {tokens, opening, closing, COUNT_OF(closing)}};
}

static struct decode_job *make_job(struct sampling_params sampling)
{
    assert_ok(sampling_params_resolve(&sampling, &config, &unit_error));
    struct decode_job *job =
        decode_job_create(&(struct decode_request){.sampling = sampling}, NULL, config.vocab_size, &unit_error);
    assert_ok(job != NULL);
    return job;
}

/* Takes a completion through one step, in which the model would draw `wanted`. Returns the token that it gets. */
static int32_t step(struct outputs *outputs, struct sequence *completion, int32_t wanted)
{
    int32_t position = completion->length - 1;
    struct batch batch = {.positions = &position};
    outputs_clear(outputs);
    outputs_add_if_needed(outputs, 0, completion, position);
    outputs_attach(outputs, &batch, 1);
    assert_int_equal(outputs->first_cells[1], 1);
    assert_int_equal(outputs->choices[0].penalized, batch.penalties != NULL);
    if (outputs->choices[0].kind == CHOICE_DRAW)
        outputs->cells[0].token = wanted;
    outputs_deliver(outputs, &batch, &config, NULL, 0, &(struct decode_output){0});
    return sequence_token(completion, position + 1);
}

/* The model draws the letters of `wanted` in order, and then dots. Both completions must come out as `expected`. */
static void expect_completion(struct sampling_params sampling, const char *wanted, const char *expected)
{
    struct outputs *outputs = unit_new(1, sizeof *outputs);
    struct decode_job *job = make_job(sampling);
    for (struct sequence *completion = job->sequences + 1; completion <= job->sequences + 2; completion++) {
        char *text = unit_new((size_t)sampling.max_tokens + 1, 1);
        const char *next = wanted;
        for (int i = 0; !completion->finished; i++) {
            text[i] = (char)step(outputs, completion, *next ? *next : '.');
            next += *next && outputs->choices[0].kind == CHOICE_DRAW;
        }
        assert_string_equal(text, expected);
    }
    decode_job_destroy(job);
}

TEST(a_spent_budget_forces_the_closing_tokens_once)
{
    expect_completion(with_budget(3, -1), "abcde", "abc>12de....");
    expect_completion(with_budget(1, -1), "abc", "a>12bc......");
    expect_completion(with_budget(2, '<'), "<ab<cdef", "<ab>12<cdef.");
    expect_completion(with_budget(0, -1), "abc", "abc.........");
}

TEST(the_budget_counts_from_the_token_that_opens_the_reasoning)
{
    expect_completion(with_budget(2, '<'), "abcd<e<f", "abcd<e<>12f.");
    expect_completion(with_budget(2, '<'), "abcd", "abcd........");
}

TEST(nothing_is_forced_once_the_model_has_closed_the_reasoning)
{
    expect_completion(with_budget(3, -1), "a>bcd", "a>bcd.......");
    expect_completion(with_budget(3, -1), "ab>cd", "ab>cd.......");
    expect_completion(with_budget(2, '<'), "<>a<bcd", "<>a<bcd.....");
}

TEST(max_tokens_and_stop_tokens_end_the_closing_tokens_too)
{
    struct sampling_params sampling = with_budget(10, -1);
    expect_completion(sampling, "", "..........>1");
    sampling = with_budget(2, -1);
    sampling.stop_tokens = &closing[1];
    sampling.stop_token_count = 1;
    expect_completion(sampling, "ab", "ab>1");
}

static void expect_refusal(struct reasoning_budget budget, const char *message)
{
    struct sampling_params sampling = with_budget(0, -1);
    sampling.reasoning_budget = budget;
    assert_false(sampling_params_resolve(&sampling, &config, &unit_error));
    assert_non_null(strstr(unit_error.message, message));
}

TEST(a_budget_that_cannot_be_followed_is_refused)
{
    expect_refusal((struct reasoning_budget){-1, -1, closing, 1}, "must not be negative");
    expect_refusal((struct reasoning_budget){1, -1}, "tokens that close the reasoning");
    expect_refusal((struct reasoning_budget){1, 128, closing, 1}, "opening of the reasoning: token 128");
    expect_refusal((struct reasoning_budget){1, -2, closing, 1}, "opening of the reasoning: token -2");
    expect_refusal((struct reasoning_budget){1, -1, (int32_t[]){1, 128}, 2}, "closing of the reasoning: token 128");
}

static void expect_lists(const struct row_penalties *row, const int *counts)
{
    assert_int_equal(row->prompt_count, 2);
    assert_memory_equal(row->prompt_tokens, ((int32_t[]){'a', 'p'}), 2 * sizeof(int32_t));
    const struct token_count *listed = row->completion_tokens;
    for (int token = 0; token < config.vocab_size; token++) {
        if (counts[token] == 0)
            continue;
        assert_int_equal(listed->token, token);
        assert_int_equal(listed->count, counts[token]);
        assert_int_equal(listed->in_prompt, token == 'a' || token == 'p');
        listed++;
    }
    assert_int_equal(listed - row->completion_tokens, row->completion_count);
}

/* The completions are much longer than the vocabulary, so their lists fill up. */
TEST(each_completion_counts_its_own_tokens_and_those_that_were_forced)
{
    struct sampling_params sampling = with_budget(5, -1);
    sampling.max_tokens = 2000;
    sampling.penalties.repetition = 1.5F;
    struct outputs *outputs = unit_new(1, sizeof *outputs);
    struct decode_job *job = make_job(sampling);
    int counts[2][128] = {{0}};
    for (int i = 0; i < 2 * sampling.max_tokens; i++) {
        int32_t token = step(outputs, &job->sequences[1 + i % 2], i < 10 ? 'a' : unit_between(0, 127));
        bool forced = i / 2 >= 5 && i / 2 < 8;
        assert_int_equal(outputs->penalizes, !forced);
        counts[i % 2][token]++;
        expect_lists(&job->penalties[i % 2].row, counts[i % 2]);
    }
    assert_int_equal(job->penalties[0].row.completion_count, config.vocab_size);
    decode_job_destroy(job);
}

TEST(a_request_without_penalties_has_no_lists)
{
    struct sampling_params sampling = with_budget(0, -1);
    sampling.min_p = 0.1F;
    sampling.penalties.repetition = 1;
    struct decode_job *job = make_job(sampling);
    assert_null(job->penalties);
    decode_job_destroy(job);
}

SUITE(draws, CASE(a_spent_budget_forces_the_closing_tokens_once),
      CASE(the_budget_counts_from_the_token_that_opens_the_reasoning),
      CASE(nothing_is_forced_once_the_model_has_closed_the_reasoning),
      CASE(max_tokens_and_stop_tokens_end_the_closing_tokens_too), CASE(a_budget_that_cannot_be_followed_is_refused),
      CASE(each_completion_counts_its_own_tokens_and_those_that_were_forced),
      CASE(a_request_without_penalties_has_no_lists))
