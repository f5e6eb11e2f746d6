#include "model/sample/decoder.h"

#include "model/pass/transformer.h"
#include "model/sample/outputs.h"
#include "model/sample/pages.h"

#include <stdlib.h>

#define SLICE_STEPS 16 /* a slice also ends after STEP_ROWS rows, so that training and new jobs get their turn */

struct step {
    struct batch batch;
    struct segment segments[DECODER_STEP_SEQUENCES];
    struct sequence *members[DECODER_STEP_SEQUENCES];
    int32_t tokens[STEP_ROWS], positions[STEP_ROWS];
    const struct adapter *adapters[STEP_ROWS];
    struct outputs outputs;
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

bool decoder_add(struct decoder *decoder, const struct job_order *order, const struct adapter *adapter,
                 struct error *err)
{
    struct job *job = NULL;
    if (order->sampling.stop_string_count > 0 && !decoder->detokenizer)
        error_set(err, ERROR_USER, "stop strings need the model's tokenizer, so give stop tokens instead: %s",
                  decoder->why_no_detokenizer.message);
    else
        job = job_create(order, adapter, err);
    if (!collective_agree(decoder->model->replica, job != NULL, err) || !job) {
        job_destroy(job);
        return false;
    }
    if (order->urgent)
        TAILQ_INSERT_HEAD(&decoder->jobs, job, link);
    else
        TAILQ_INSERT_TAIL(&decoder->jobs, job, link);
    return true;
}

void decoder_cancel(struct decoder *decoder, uint64_t id)
{
    struct job *job;
    TAILQ_FOREACH (job, &decoder->jobs, link) {
        if (job->id == id) {
            job->failed = true;
            error_set(&job->error, ERROR_USER, "the request was cancelled");
        }
    }
}

void decoder_forget(struct decoder *decoder, uint64_t cache_key)
{
    pages_forget(&decoder->pages, cache_key);
}

/* Frees the pages of sequences younger than `elder`, youngest first, until there are enough for it. */
static bool evict_for(struct decoder *decoder, const struct sequence *elder)
{
    struct job *job = TAILQ_LAST(&decoder->jobs, job_list);
    struct sequence *victim = job->sequences + job->sampling.sample_count;
    while (!pages_suffice(&decoder->pages, elder, 0) && victim != elder) {
        pages_release(&decoder->pages, victim);
        if (sequence_is_prompt(victim)) {
            job = TAILQ_PREV(job, job_list, link);
            victim = job->sequences + job->sampling.sample_count;
        } else {
            victim--;
        }
    }
    return pages_suffice(&decoder->pages, elder, 0);
}

static bool find_pages(struct decoder *decoder, struct sequence *sequence)
{
    int missing = pages_missing(sequence), running = decoder->step.batch.segment_count;
    /* A newcomer leaves a page for each of its elders, or it would soon be evicted again. */
    bool waits = (sequence->page_count == 0 || sequence_is_prompt(sequence)) && missing > 0 && running > 0;
    if (waits ? !pages_suffice(&decoder->pages, sequence, running) : !evict_for(decoder, sequence)) {
        if (running == 0) {
            sequence->job->failed = true;
            error_set(&sequence->job->error, ERROR_SERVER,
                      "a sequence of %d tokens does not fit in the KV cache, which holds %d: raise --kv-cache-memory",
                      sequence->length + 1, decoder->pages.cache.pages * KV_PAGE);
        }
        return false;
    }
    pages_grow(&decoder->pages, sequence);
    return true;
}

/* Returns false if the step can take no more. */
static bool enlist(struct decoder *decoder, struct sequence *sequence)
{
    struct step *step = &decoder->step;
    struct batch *batch = &step->batch;
    if (batch->rows == STEP_ROWS || batch->segment_count == DECODER_STEP_SEQUENCES || !find_pages(decoder, sequence))
        return false;
    int count = MIN(pages_next_stop(&decoder->pages, sequence) - sequence->cached, STEP_ROWS - batch->rows);
    step->members[batch->segment_count] = sequence;
    step->segments[batch->segment_count++] =
        (struct segment){batch->rows, count,           sequence->cached,
                         -1,          sequence->pages, states_slot(&decoder->pages.states, sequence->state)};
    for (int position = sequence->cached; position < sequence->cached + count; position++) {
        int row = batch->rows++;
        step->tokens[row] = sequence_token(sequence, position);
        step->positions[row] = position;
        step->adapters[row] = sequence->job->adapter;
        outputs_consider(&step->outputs, row, sequence, position);
    }
    return true;
}

static bool enlist_job(struct decoder *decoder, struct job *job)
{
    struct sequence *prompt = job->sequences;
    if (prompt->page_count == 0) {
        pages_recall(&decoder->pages, prompt, MIN(prompt->length, job->first_output));
        job->answer.cached_tokens = prompt->cached;
    }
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
    step->outputs.count = step->outputs.widest = 0;
    step->outputs.draws = false;
    step->batch = (struct batch){.segments = step->segments,
                                 .tokens = step->tokens,
                                 .positions = step->positions,
                                 .adapters = step->adapters,
                                 .cache = &decoder->pages.cache,
                                 .states = &decoder->pages.states.cache};
    for (struct job *job = TAILQ_FIRST(&decoder->jobs); job && enlist_job(decoder, job);)
        job = TAILQ_NEXT(job, link);
    step->batch.output_rows = step->outputs.count;
    step->batch.output_cells = step->outputs.count * step->outputs.widest;
    step->batch.draws = step->outputs.draws;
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
    outputs_compute(&step->outputs, &pass, decoder->detokenizer);
    for (int i = 0; i < step->batch.segment_count; i++) {
        pages_remember(&decoder->pages, step->members[i], step->segments[i].position);
        if (step->members[i]->finished)
            pages_release(&decoder->pages, step->members[i]);
    }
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
    retire_jobs(decoder, finished);
    for (int steps = 0, rows = 0;
         steps < SLICE_STEPS && rows < STEP_ROWS && !TAILQ_EMPTY(&decoder->jobs) && TAILQ_EMPTY(finished); steps++) {
        plan_step(decoder);
        rows += decoder->step.batch.rows;
        if (decoder->step.batch.rows > 0)
            run_step(decoder);
        retire_jobs(decoder, finished);
    }
}
