#include "model/sample/decode_job.h"

#include "base/random.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

static bool copy_sampling(struct decode_job *job, const struct sampling_params *given, struct error *err)
{
    struct sampling_params *copy = &job->sampling;
    *copy = *given;
    copy->prompt = arena_copy(&job->arena, given->prompt, (size_t)given->prompt_length, sizeof *given->prompt, err);
    copy->stop_tokens =
        arena_copy(&job->arena, given->stop_tokens, (size_t)given->stop_token_count, sizeof *given->stop_tokens, err);
    copy->stop_strings = arena_new(&job->arena, (size_t)given->stop_string_count, sizeof *given->stop_strings, err);
    bool ok = copy->prompt && copy->stop_tokens && copy->stop_strings;
    for (int i = 0; ok && i < given->stop_string_count; i++) {
        copy->stop_strings[i] = arena_copy_text(&job->arena, given->stop_strings[i], err);
        ok = copy->stop_strings[i] != NULL;
    }
    return ok;
}

static bool make_sequences(struct decode_job *job, struct error *err)
{
    const struct sampling_params *sampling = &job->sampling;
    size_t completions = (size_t)sampling->completion_count, max_tokens = (size_t)sampling->max_tokens;
    size_t table_size = CEIL_DIV((size_t)sampling->prompt_length + max_tokens, KV_PAGE);
    int *pages = arena_new(&job->arena, (1 + completions) * table_size, sizeof *pages, err);
    void **addresses = arena_new(&job->arena, (1 + completions) * table_size, sizeof *addresses, err);
    int32_t *tokens = arena_new(&job->arena, completions * max_tokens, sizeof *tokens, err);
    float *logprobs = arena_new(&job->arena, completions * max_tokens, sizeof *logprobs, err);
    job->sequences = arena_new(&job->arena, 1 + completions, sizeof *job->sequences, err);
    job->result = (struct sample_result){
        .count = sampling->completion_count,
        .prompt_length = sampling->prompt_length,
        .completions = arena_new(&job->arena, completions, sizeof(struct completion), err),
    };
    if (!pages || !addresses || !tokens || !logprobs || !job->sequences || !job->result.completions)
        return false;
    job->sequences[0] =
        (struct sequence){.job = job, .length = sampling->prompt_length - 1, .pages = pages, .addresses = addresses};
    for (size_t i = 0; i < completions; i++, tokens += max_tokens, logprobs += max_tokens) {
        pages += table_size;
        addresses += table_size;
        job->sequences[1 + i] = (struct sequence){.job = job,
                                                  .length = sampling->prompt_length,
                                                  .pages = pages,
                                                  .addresses = addresses,
                                                  .tokens = tokens,
                                                  .logprobs = logprobs};
        job->result.completions[i] = (struct completion){.tokens = tokens, .logprobs = logprobs};
    }
    job->unfinished = sampling->completion_count;
    return true;
}

static bool make_prompt_logprobs(struct decode_job *job, struct error *err)
{
    if (!job->sampling.scores_prompt)
        return true;
    job->prompt_logprobs = arena_new(&job->arena, (size_t)job->sampling.prompt_length, sizeof(float), err);
    for (int i = 0; job->prompt_logprobs && i < job->sampling.prompt_length; i++)
        job->prompt_logprobs[i] = NAN;
    job->result.prompt_logprobs = job->prompt_logprobs;
    return job->prompt_logprobs != NULL;
}

/* Allocates a table with every logprob set to `filler`, and points the result's `view` at it. */
static bool make_table(struct decode_job *job, int rows, int width, float filler, struct writable_table *table,
                       struct logprob_table *view, struct error *err)
{
    size_t cells = (size_t)rows * (size_t)width;
    if (width == 0)
        return true;
    *table = (struct writable_table){arena_new(&job->arena, cells, sizeof(int32_t), err),
                                     arena_new(&job->arena, cells, sizeof(float), err)};
    *view = (struct logprob_table){rows, width, table->tokens, table->logprobs};
    for (size_t i = 0; table->logprobs && i < cells; i++)
        table->logprobs[i] = filler;
    return table->tokens && table->logprobs;
}

/* Allocates the logprob tables that the request asks for, and sets the job's `first_output`. */
static bool make_tables(struct decode_job *job, struct error *err)
{
    struct sampling_params *sampling = &job->sampling;
    struct sample_result *result = &job->result;
    int length = sampling->prompt_length, width = sampling->targets.width;
    bool ok = make_table(job, length, sampling->prompt_top, UNSCORED_LOGPROB, &job->top, &result->top, err) &&
              make_table(job, length - 1, width, 0, &job->targets, &result->targets, err) &&
              make_table(job, length - 1, sampling->alternatives, 0, &job->alternatives, &result->alternatives, err);
    for (int i = 0; ok && i < sampling->completion_count; i++)
        ok = make_table(job, sampling->max_tokens, sampling->completion_top, 0, &job->sequences[1 + i].top,
                        &result->completions[i].top, err);
    result->sparse_targets = sampling->sparse_targets;
    job->first_output = sampling->alternatives > 0   ? 0
                        : sampling->first_scored > 0 ? sampling->first_scored - 1
                                                     : length;
    for (int cell = 0; ok && cell < (length - 1) * width; cell++) {
        job->targets.tokens[cell] = sampling->targets.tokens[cell];
        if (job->targets.tokens[cell] >= 0)
            job->first_output = MIN(job->first_output, cell / width);
    }
    sampling->targets = result->targets;
    return ok;
}

struct decode_job *decode_job_create(const struct decode_request *request, const struct adapter *adapter,
                                     struct error *err)
{
    struct decode_job *job = memory_new(1, sizeof *job, err);
    if (!job)
        return NULL;
    job->id = request->id;
    job->cache_key = request->cache_key;
    job->adapter = adapter;
    if (copy_sampling(job, &request->sampling, err) && make_sequences(job, err) && make_prompt_logprobs(job, err) &&
        make_tables(job, err))
        return job;
    decode_job_destroy(job);
    return NULL;
}

void decode_job_destroy(struct decode_job *job)
{
    if (job)
        arena_free(&job->arena);
    free(job);
}

void decode_job_list_destroy(struct decode_job_list *jobs)
{
    for (struct decode_job *job = TAILQ_FIRST(jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        decode_job_destroy(job);
    }
    TAILQ_INIT(jobs);
}

int32_t sequence_token(const struct sequence *sequence, int position)
{
    const struct sampling_params *sampling = &sequence->job->sampling;
    return position < sampling->prompt_length ? sampling->prompt[position]
                                              : sequence->tokens[position - sampling->prompt_length];
}

static size_t completion_index(const struct sequence *sequence)
{
    return (size_t)(sequence - sequence->job->sequences) - 1;
}

struct choice sequence_next_draw(const struct sequence *sequence)
{
    const struct sampling_params *sampling = &sequence->job->sampling;
    double uniform = random_unit(random_at(sampling->seed, completion_index(sequence)), (uint64_t)sequence->length);
    return (struct choice){CHOICE_DRAW, sampling->temperature, sampling->top_k, sampling->top_p, uniform};
}

static bool is_among(int32_t token, const int32_t *tokens, int count)
{
    for (int i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

void sequence_extend(struct sequence *sequence, int32_t token, float logprob, const struct model_config *config,
                     const struct detokenizer *detokenizer)
{
    struct decode_job *job = sequence->job;
    const struct sampling_params *sampling = &job->sampling;
    struct completion *completion = &job->result.completions[completion_index(sequence)];
    sequence->tokens[completion->length] = token;
    sequence->logprobs[completion->length++] = logprob;
    sequence->length++;
    completion->top.rows = completion->length;

    completion->stopped =
        is_among(token, sampling->stop_tokens, sampling->stop_token_count) ||
        (sampling->stops_at_end_token && is_among(token, config->end_tokens, config->end_token_count));
    for (int i = 0; i < sampling->stop_string_count && !completion->stopped; i++)
        completion->stopped =
            detokenizer_completes(detokenizer, completion->tokens, completion->length, sampling->stop_strings[i]);
    sequence->finished = completion->stopped || completion->length == sampling->max_tokens;
    job->unfinished -= sequence->finished;
    if (!isfinite(logprob)) {
        job->failed = true;
        error_set(&job->error, ERROR_USER, "the model's output is not finite: the adapter has diverged");
    }
}
