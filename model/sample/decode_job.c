#include "model/sample/decode_job.h"

#include "base/random.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

static bool copy_targets(struct decode_job *job, const struct target_table *given, struct error *err)
{
    struct target_table *copy = &job->sampling.targets;
    if (given->width == 0)
        return true;
    copy->row_starts = arena_copy(&job->arena, given->row_starts, (size_t)given->rows + 1, sizeof(int32_t), err);
    copy->tokens = arena_copy(&job->arena, given->tokens, (size_t)given->count, sizeof(int32_t), err);
    return copy->row_starts && copy->tokens;
}

static bool copy_closing(struct decode_job *job, struct error *err)
{
    struct reasoning_budget *budget = &job->sampling.reasoning_budget;
    if (budget->tokens == 0)
        return true;
    budget->closing = arena_copy(&job->arena, budget->closing, (size_t)budget->closing_count, sizeof(int32_t), err);
    return budget->closing != NULL;
}

static bool copy_images(struct decode_job *job, struct error *err)
{
    struct input_images *images = &job->sampling.images;
    if (images->count == 0)
        return true;
    images->each = arena_copy(&job->arena, images->each, (size_t)images->count, sizeof *images->each, err);
    for (int i = 0; images->each && i < images->count; i++) {
        struct image_file *file = &images->each[i].image.file;
        if (!(file->bytes = arena_copy(&job->arena, file->bytes, file->size, 1, err)))
            return false;
    }
    return images->each != NULL;
}

static bool copy_sampling(struct decode_job *job, const struct sampling_params *given, struct error *err)
{
    struct sampling_params *copy = &job->sampling;
    *copy = *given;
    copy->prompt = arena_copy(&job->arena, given->prompt, (size_t)given->prompt_length, sizeof *given->prompt, err);
    copy->stop_tokens =
        arena_copy(&job->arena, given->stop_tokens, (size_t)given->stop_token_count, sizeof *given->stop_tokens, err);
    copy->stop_strings = arena_new(&job->arena, (size_t)given->stop_string_count, sizeof *given->stop_strings, err);
    copy->penalties.biases = NULL;
    bool ok = copy->prompt && copy->stop_tokens && copy->stop_strings && copy_closing(job, err) &&
              copy_images(job, err) && copy_targets(job, &given->targets, err);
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
    size_t entries = (1 + completions) * PAGE_KINDS * table_size;
    int *pages = arena_new(&job->arena, entries, sizeof *pages, err);
    int32_t *tokens = arena_new(&job->arena, completions * max_tokens, sizeof *tokens, err);
    job->sequences = arena_new(&job->arena, 1 + completions, sizeof *job->sequences, err);
    if (!pages || !tokens || !job->sequences)
        return false;
    job->sequences[0] = (struct sequence){.job = job, .length = sampling->prompt_length - 1};
    for (size_t i = 0; i < completions; i++, tokens += max_tokens)
        job->sequences[1 + i] = (struct sequence){.job = job,
                                                  .length = sampling->prompt_length,
                                                  .tokens = tokens,
                                                  .reasoning = reasoning_start(&sampling->reasoning_budget)};
    for (size_t i = 0; i < (1 + completions) * PAGE_KINDS; i++)
        job->sequences[i / PAGE_KINDS].tables[i % PAGE_KINDS] = (struct page_table){pages + i * table_size};
    job->unfinished = sampling->completion_count;
    return true;
}

static bool make_penalties(struct decode_job *job, const struct sampling_params *given, int vocab_size,
                           struct error *err)
{
    if (!penalty_lists_needed(&given->penalties))
        return true;
    job->penalties = penalty_lists_create(given, vocab_size, &job->arena, err);
    return job->penalties != NULL;
}

struct decode_job *decode_job_create(const struct decode_request *request, const struct adapter *adapter,
                                     int vocab_size, struct error *err)
{
    struct decode_job *job = memory_new(1, sizeof *job, err);
    if (!job)
        return NULL;
    job->id = request->id;
    job->cache_key = request->cache_key;
    job->adapter = adapter;
    while (!sampling_wanted_cells(&request->sampling, job->next_output).next)
        job->next_output++;
    if (copy_sampling(job, &request->sampling, err) && make_sequences(job, err) &&
        make_penalties(job, &request->sampling, vocab_size, err))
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

struct wanted_cells sequence_wanted_cells(const struct sequence *sequence, int position)
{
    int first_new = sequence_is_prompt(sequence) ? sequence->job->next_output : sequence->length - 1;
    return position >= first_new ? sampling_wanted_cells(&sequence->job->sampling, position) : (struct wanted_cells){0};
}

int32_t sequence_token(const struct sequence *sequence, int position)
{
    const struct sampling_params *sampling = &sequence->job->sampling;
    return position < sampling->prompt_length ? sampling->prompt[position]
                                              : sequence->tokens[position - sampling->prompt_length];
}

int32_t sequence_forced_token(const struct sequence *sequence)
{
    return reasoning_forced_token(sequence->reasoning, &sequence->job->sampling.reasoning_budget);
}

struct choice sequence_next_draw(const struct sequence *sequence)
{
    const struct sampling_params *sampling = &sequence->job->sampling;
    uint64_t stream = random_at(sampling->seed, (uint64_t)sequence_completion_index(sequence));
    double uniform = random_unit(stream, (uint64_t)sequence->length);
    return (struct choice){CHOICE_DRAW,
                           sampling->temperature,
                           sampling->top_k,
                           sampling->top_p,
                           uniform,
                           sampling->min_p,
                           sequence_penalties(sequence) != NULL};
}

const struct row_penalties *sequence_penalties(const struct sequence *sequence)
{
    if (!sequence->job->penalties || sequence_is_prompt(sequence) || sequence_forced_token(sequence) >= 0)
        return NULL;
    const struct row_penalties *row = &sequence->job->penalties[sequence_completion_index(sequence)].row;
    return row_has_penalties(row) ? row : NULL;
}

static bool is_among(int32_t token, const int32_t *tokens, int count)
{
    for (int i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

bool sequence_extend(struct sequence *sequence, struct cell drawn, const struct model_config *config,
                     const struct token_strings *token_bytes)
{
    struct decode_job *job = sequence->job;
    const struct sampling_params *sampling = &job->sampling;
    int count = ++sequence->length - sampling->prompt_length;
    sequence->tokens[count - 1] = drawn.token;
    sequence->reasoning = reasoning_after(sequence->reasoning, &sampling->reasoning_budget, drawn.token);
    if (job->penalties)
        penalty_lists_add(&job->penalties[sequence_completion_index(sequence)], drawn.token);

    bool stopped = is_among(drawn.token, sampling->stop_tokens, sampling->stop_token_count) ||
                   (sampling->stops_at_end_token && is_among(drawn.token, config->end_tokens, config->end_token_count));
    for (int i = 0; i < sampling->stop_string_count && !stopped; i++)
        stopped = stop_string_completed(token_bytes, sequence->tokens, count, sampling->stop_strings[i]);
    sequence->finished = stopped || count == sampling->max_tokens;
    job->unfinished -= sequence->finished;
    if (!isfinite(drawn.logprob)) {
        job->failed = true;
        error_set(&job->error, ERROR_USER, "the model's output is not finite: the adapter has diverged");
    }
    return stopped;
}
