#include "model/sample/decoder.h"

#include <stdlib.h>

#include "model/pass/transformer.h"
#include "model/pass/unembed.h"
#include "model/sample/pages.h"

#define STEP_ROWS 512
#define SLICE_STEPS 16 /* a slice also ends after STEP_ROWS rows, so that training and new jobs get their turn */

/* Rows of a step that need logits. */
struct outputs {
    int count;
    int rows[STEP_ROWS];
    struct sequence *sequences[STEP_ROWS];
};

struct step {
    struct batch batch;
    struct segment segments[DECODER_STEP_SEQUENCES];
    struct sequence *members[DECODER_STEP_SEQUENCES];
    int32_t tokens[STEP_ROWS], positions[STEP_ROWS];
    const struct adapter *adapters[STEP_ROWS];
    struct outputs scored, drawn;
};

struct decoder {
    struct model *model;
    struct detokenizer *detokenizer;
    struct error why_no_detokenizer;
    struct pages pages;
    struct job_list jobs;
    struct step step;
};

struct decoder *decoder_create(struct model *model, const char *directory, size_t cache_budget, struct error *err)
{
    struct decoder *decoder = memory_new(1, sizeof *decoder, err);
    if (decoder)
        TAILQ_INIT(&decoder->jobs);
    if (!collective_agree(model->replica, decoder != NULL, err) || !decoder ||
        !pages_create(&decoder->pages, model, cache_budget, err)) {
        decoder_destroy(decoder);
        return NULL;
    }
    decoder->model = model;
    decoder->detokenizer = detokenizer_load(directory, model->config.vocab_size, &decoder->why_no_detokenizer);
    return decoder;
}

void decoder_destroy(struct decoder *decoder)
{
    if (!decoder)
        return;
    job_list_destroy(&decoder->jobs);
    pages_destroy(&decoder->pages);
    detokenizer_destroy(decoder->detokenizer);
    free(decoder);
}

bool decoder_add(struct decoder *decoder, uint64_t id, const struct adapter *adapter, const struct sampling *sampling,
                 struct error *err)
{
    struct job *job = NULL;
    if (sampling->stop_string_count > 0 && !decoder->detokenizer)
        error_set(err, ERROR_USER, "stop strings need the model's tokenizer, so give stop tokens instead: %s",
                  decoder->why_no_detokenizer.message);
    else
        job = job_create(id, adapter, sampling, err);
    if (!collective_agree(decoder->model->replica, job != NULL, err) || !job) {
        job_destroy(job);
        return false;
    }
    TAILQ_INSERT_TAIL(&decoder->jobs, job, link);
    return true;
}

/* Frees the pages of sequences younger than `elder`, youngest first, until `wanted` are free. */
static bool evict_for(struct decoder *decoder, const struct sequence *elder, int wanted)
{
    struct job *job = TAILQ_LAST(&decoder->jobs, job_list);
    struct sequence *victim = job->sequences + job->sampling.sample_count;
    while (decoder->pages.free_count < wanted && victim != elder) {
        pages_release(&decoder->pages, victim);
        if (sequence_is_prompt(victim)) {
            job = TAILQ_PREV(job, job_list, link);
            victim = job->sequences + job->sampling.sample_count;
        } else {
            victim--;
        }
    }
    return decoder->pages.free_count >= wanted;
}

static bool find_pages(struct decoder *decoder, struct sequence *sequence)
{
    int missing = pages_missing(sequence, sequence->length), running = decoder->step.batch.segment_count;
    /* A newcomer leaves a page for each of its elders, or it would soon be evicted again. */
    bool waits = sequence->page_count == 0 && running > 0;
    if (waits ? decoder->pages.free_count < missing + running : !evict_for(decoder, sequence, missing)) {
        if (running == 0) {
            sequence->job->failed = true;
            error_set(&sequence->job->error, ERROR_SERVER,
                      "a sequence of %d tokens does not fit in the KV cache, which holds %d: raise --kv-cache-memory",
                      sequence->length + 1, decoder->pages.cache.pages * KV_PAGE);
        }
        return false;
    }
    pages_grow(&decoder->pages, sequence, sequence->length);
    return true;
}

static void add_output(struct outputs *outputs, int row, struct sequence *sequence)
{
    outputs->rows[outputs->count] = row;
    outputs->sequences[outputs->count++] = sequence;
}

/* Returns false if the step can take no more. */
static bool enlist(struct decoder *decoder, struct sequence *sequence)
{
    struct step *step = &decoder->step;
    struct batch *batch = &step->batch;
    if (batch->rows == STEP_ROWS || batch->segment_count == DECODER_STEP_SEQUENCES || !find_pages(decoder, sequence))
        return false;
    int count = MIN(sequence->length - sequence->cached, STEP_ROWS - batch->rows),
        first_scored = sequence->job->sampling.first_scored;
    step->members[batch->segment_count] = sequence;
    step->segments[batch->segment_count++] =
        (struct segment){batch->rows, count, sequence->cached, -1, sequence->pages};
    for (int position = sequence->cached; position < sequence->cached + count; position++) {
        int row = batch->rows++;
        step->tokens[row] = sequence_token(sequence, position);
        step->positions[row] = position;
        step->adapters[row] = sequence->job->adapter;
        if (sequence_is_prompt(sequence) && first_scored > 0 && position + 1 >= first_scored)
            add_output(&step->scored, row, sequence);
        else if (!sequence_is_prompt(sequence) && position + 1 == sequence->length)
            add_output(&step->drawn, row, sequence);
    }
    return true;
}

static bool enlist_job(struct decoder *decoder, struct job *job)
{
    struct sequence *prompt = job->sequences;
    if (prompt->cached < prompt->length)
        return enlist(decoder, prompt);
    for (struct sequence *sample = prompt + 1; sample <= prompt + job->sampling.sample_count; sample++)
        if (!sample->finished && !enlist(decoder, sample))
            return false;
    return true;
}

static void plan_step(struct decoder *decoder)
{
    struct step *step = &decoder->step;
    step->scored.count = step->drawn.count = 0;
    step->batch = (struct batch){.segments = step->segments,
                                 .tokens = step->tokens,
                                 .positions = step->positions,
                                 .adapters = step->adapters,
                                 .cache = &decoder->pages.cache};
    for (struct job *job = TAILQ_FIRST(&decoder->jobs); job && enlist_job(decoder, job);)
        job = TAILQ_NEXT(job, link);
    step->batch.output_rows = step->batch.output_cells = MAX(step->scored.count, step->drawn.count);
    step->batch.draws = step->drawn.count > 0;
}

static void score_prompts(const struct step *step, struct pass *pass, int first, int count)
{
    const int *rows = step->scored.rows + first;
    struct sequence *const *prompts = step->scored.sequences + first;
    struct cell cells[STEP_ROWS];
    float logprobs[STEP_ROWS];
    for (int i = 0; i < count; i++)
        cells[i] = (struct cell){i, sequence_token(prompts[i], step->positions[rows[i]] + 1)};
    unembed_forward(pass, rows, count);
    unembed_logprobs(pass, cells, count, logprobs);
    for (int i = 0; i < count; i++)
        prompts[i]->job->prompt_logprobs[step->positions[rows[i]] + 1] = logprobs[i];
}

static void draw_tokens(struct decoder *decoder, struct pass *pass, int first, int count)
{
    struct sequence *const *samples = decoder->step.drawn.sequences + first;
    struct draw draws[DECODER_STEP_SEQUENCES];
    int32_t tokens[DECODER_STEP_SEQUENCES];
    struct cell cells[DECODER_STEP_SEQUENCES];
    float logprobs[DECODER_STEP_SEQUENCES];
    for (int i = 0; i < count; i++)
        draws[i] = sequence_next_draw(samples[i]);
    unembed_forward(pass, decoder->step.drawn.rows + first, count);
    unembed_draw(pass, draws, tokens);
    for (int i = 0; i < count; i++)
        cells[i] = (struct cell){i, tokens[i]};
    unembed_logprobs(pass, cells, count, logprobs);
    for (int i = 0; i < count; i++) {
        sequence_extend(samples[i], tokens[i], logprobs[i], &decoder->model->config, decoder->detokenizer);
        if (samples[i]->finished)
            pages_release(&decoder->pages, samples[i]);
    }
}

static void run_step(struct decoder *decoder)
{
    const struct step *step = &decoder->step;
    struct pass pass;
    struct error err;
    bool ok = pass_begin(&pass, decoder->model, &step->batch, &err);
    for (int i = 0; i < step->batch.segment_count; i++) {
        step->members[i]->cached += step->segments[i].rows;
        if (!ok) {
            step->members[i]->job->failed = true;
            step->members[i]->job->error = err;
        }
    }
    if (!ok)
        return;
    transformer_forward(&pass);
    for (int first = 0; first < step->scored.count; first += pass.chunk.capacity)
        score_prompts(step, &pass, first, MIN(step->scored.count - first, pass.chunk.capacity));
    for (int first = 0; first < step->drawn.count; first += pass.chunk.capacity)
        draw_tokens(decoder, &pass, first, MIN(step->drawn.count - first, pass.chunk.capacity));
}

static void retire_jobs(struct decoder *decoder, struct job_list *finished)
{
    for (struct job *job = TAILQ_FIRST(&decoder->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->unfinished > 0 && !job->failed)
            continue;
        for (int i = job->sampling.sample_count; i >= 0; i--)
            pages_release(&decoder->pages, &job->sequences[i]);
        TAILQ_REMOVE(&decoder->jobs, job, link);
        TAILQ_INSERT_TAIL(finished, job, link);
    }
}

void decoder_run(struct decoder *decoder, struct job_list *finished)
{
    for (int steps = 0, rows = 0;
         steps < SLICE_STEPS && rows < STEP_ROWS && !TAILQ_EMPTY(&decoder->jobs) && TAILQ_EMPTY(finished); steps++) {
        plan_step(decoder);
        rows += decoder->step.batch.rows;
        if (decoder->step.batch.rows > 0)
            run_step(decoder);
        retire_jobs(decoder, finished);
    }
}
