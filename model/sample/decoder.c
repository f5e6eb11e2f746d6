#include "model/sample/decoder.h"

#include "base/log.h"
#include "base/text.h"
#include "model/sample/graphs.h"
#include "model/sample/preemption.h"
#include "model/sample/step_scheduler.h"
#include "model/transformer/pass_buffer.h"
#include "model/transformer/pipeline.h"
#include "model/transformer/transformer.h"
#include "model/transformer/unembed.h"

#include <stdlib.h>
#include <string.h>

/* decoder_run returns after this many steps, or sooner once its steps add up to MAX_STEP_ROWS rows, MAX_STEP_CELLS
 * cells, or half the work that one step may have. */
#define MAX_STEPS_PER_CALL 16

/* The arrays behind a report, which together take less than 2 MiB. They have room for one more step whenever
 * decoder_run goes on. A job whose ending does not fit stays for the next report. */
struct report_arrays {
    int output_count, cell_count, ending_count;
    struct decode_output outputs[2 * MAX_STEP_ROWS];
    struct cell cells[2 * MAX_STEP_CELLS];
    struct decode_ending endings[DECODER_MAX_ADDED + DECODER_MAX_STEP_SEQUENCES];
};

struct decoder {
    struct model *model;
    struct detokenizer *detokenizer;
    struct error detokenizer_error;  /* why `detokenizer` is NULL */
    struct step_scheduler scheduler; /* has the jobs and the KV cache */
    uint64_t shrinks;                /* how many times the pool has taken memory back from the cache */
    struct graphs graphs;
    struct step step;
    struct report_arrays report;
};

static size_t memory_in_use(const void *context)
{
    return cache_in_use(&((const struct decoder *)context)->scheduler.cache);
}

/* The memory pool calls this to take memory back. */
static void shrink_cache(void *context, size_t limit)
{
    struct decoder *decoder = context;
    struct cache *cache = &decoder->scheduler.cache;
    log_debug("the KV cache shrinks to %s, and its sequences hold %s", text_size((double)limit).text,
              text_size((double)cache_in_use(cache)).text);
    preemption_shrink(cache, &decoder->scheduler.queues, limit);
    cache_shrink(cache, limit);
    decoder->shrinks++;
}

struct decoder *decoder_create(struct model *model, const char *directory, struct error *err)
{
    struct decoder *decoder = memory_new(1, sizeof *decoder, err);
    if (decoder) {
        decoder->model = model;
        decoder->scheduler = (struct step_scheduler){model, .work = work_model_make(model), .max_rows = MAX_STEP_ROWS};
        TAILQ_INIT(&decoder->scheduler.queues.list);
    }
    if (!collective_agree(model->replica, decoder != NULL, err) || !decoder ||
        !cache_create(&decoder->scheduler.cache, model, err)) {
        decoder_destroy(decoder);
        return NULL;
    }
    model->pool.cache_owner = (struct cache_owner){decoder, memory_in_use, shrink_cache};
    decoder->detokenizer = detokenizer_load(directory, model->config.vocab_size, &decoder->detokenizer_error);
    return decoder;
}

static void release_job(struct cache *cache, struct decode_job *job)
{
    for (int i = job->sampling.completion_count; i >= 0; i--)
        pages_release(&cache->pages, &job->sequences[i]);
}

static void remove_job(struct step_scheduler *scheduler, struct decode_job *job)
{
    release_job(&scheduler->cache, job);
    job_queues_remove(&scheduler->queues, job);
    decode_job_destroy(job);
    scheduler->max_rows = MAX_STEP_ROWS;
}

void decoder_clear(struct decoder *decoder)
{
    for (struct decode_job *job; (job = job_queues_next(&decoder->scheduler.queues, NULL));)
        remove_job(&decoder->scheduler, job);
}

void decoder_destroy(struct decoder *decoder)
{
    if (!decoder)
        return;
    graphs_clear(&decoder->graphs, decoder->model->device);
    decoder_clear(decoder);
    cache_destroy(&decoder->scheduler.cache);
    decoder->model->pool.cache_owner = (struct cache_owner){0};
    detokenizer_destroy(decoder->detokenizer);
    free(decoder);
}

void decoder_add(struct decoder *decoder, const struct decode_request *request, const struct adapter *adapter)
{
    struct decode_job *job = NULL;
    struct error err;
    if (request->sampling.stop_string_count > 0 && !decoder->detokenizer)
        error_set(&err, ERROR_USER, "stop strings need the model's tokenizer, so give stop tokens instead: %s",
                  decoder->detokenizer_error.message);
    else
        job = decode_job_create(request, adapter, &err);
    struct job_queues *queues = &decoder->scheduler.queues;
    if (queues->count == 0)
        decoder->model->pool.decode_headroom = decoder->model->pool.training_headroom = 0;
    bool queued = job && job_queues_add(queues, job, request->tenant, &err);
    if (collective_agree(decoder->model->replica, queued, &err))
        return;
    if (queued)
        job_queues_remove(queues, job);
    decode_job_destroy(job);
    decoder->report.endings[decoder->report.ending_count++] = (struct decode_ending){request->id, 0, true, err};
}

void decoder_cancel(struct decoder *decoder, uint64_t id)
{
    for (struct decode_job *job = NULL; (job = job_queues_next(&decoder->scheduler.queues, job));) {
        if (job->id == id) {
            job->failed = true;
            error_set(&job->error, ERROR_USER, "the request was cancelled");
        }
    }
}

void decoder_invalidate_prefixes(struct decoder *decoder, uint64_t cache_key)
{
    pages_invalidate_prefixes(&decoder->scheduler.cache.pages, cache_key);
}

/* Records that a step has computed a sequence's segment. */
static void advance(struct cache *cache, struct sequence *sequence, const struct segment *segment)
{
    sequence->computed += segment->rows;
    if (sequence_is_prompt(sequence) && sequence->computed % KV_PAGE == 0)
        cache_add_spare_state(cache); /* the state at this page boundary is about to be cached */
    pages_advance(&cache->pages, sequence, segment->position);
    if (sequence->finished)
        pages_release(&cache->pages, sequence);
}

static void report_outputs(struct decoder *decoder, const struct cell *cells)
{
    const struct step *step = &decoder->step;
    struct report_arrays *report = &decoder->report;
    int cell_count = step->outputs.first_cells[step->outputs.count];
    outputs_deliver(&step->outputs, &step->batch, cells, &decoder->model->config, decoder->detokenizer,
                    report->cell_count, report->outputs + report->output_count);
    memcpy(report->cells + report->cell_count, cells, (size_t)cell_count * sizeof *cells);
    report->output_count += step->outputs.count;
    report->cell_count += cell_count;
}

/* Runs the scheduled step. If its pass buffer does not fit, nothing is computed, and the next step is smaller. A step
 * of a single row that does not fit fails its job. */
static void run_step(struct decoder *decoder)
{
    const struct step *step = &decoder->step;
    struct pass pass;
    struct error err;
    uint64_t shrinks = decoder->shrinks;
    struct pass_buffer buffer;
    transformer_init(&pass, decoder->model, &step->batch);
    if (!pass_buffer_reserve(&pass, 1, &buffer, &err)) {
        if (step->batch.rows > 1) {
            step_scheduler_halve_rows(&decoder->scheduler, step->batch.rows);
        } else {
            step->sequences[0]->job->failed = true;
            step->sequences[0]->job->error = err;
        }
        return;
    }
    if (decoder->shrinks != shrinks)
        return; /* the pass buffer took memory from the cache, so pages may have moved: schedule the step again */
    pass_buffer_place(&buffer, &pass, 0);
    pipeline_receive(decoder->model, PREVIOUS_STAGE, pass.stream);
    graphs_run(&decoder->graphs, &pass); /* the forward pass and the unembedding, with or without a graph */
    pipeline_send(decoder->model, NEXT_STAGE, pass.stream);
    if (step->outputs.count > 0)
        report_outputs(decoder, unembed_download_cells(&pass));
    for (int i = 0; i < step->batch.segment_count; i++)
        advance(&decoder->scheduler.cache, step->sequences[i], &step->segments[i]);
}

/* Removes the jobs that have ended, and returns whether there were any. */
static bool report_endings(struct decoder *decoder)
{
    struct report_arrays *report = &decoder->report;
    int before = report->ending_count;
    struct job_queues *queues = &decoder->scheduler.queues;
    for (struct decode_job *job = job_queues_next(queues, NULL), *next; job; job = next) {
        next = job_queues_next(queues, job);
        if (!decode_job_has_ended(job))
            continue;
        if (report->ending_count == COUNT_OF(report->endings)) {
            release_job(&decoder->scheduler.cache, job);
            continue;
        }
        report->endings[report->ending_count++] =
            (struct decode_ending){job->id, job->cached_tokens, job->failed, job->error};
        remove_job(&decoder->scheduler, job);
    }
    return report->ending_count > before;
}

static void take_step(struct decoder *decoder)
{
    struct job_queues *queues = &decoder->scheduler.queues;
    const struct sequence *priority = job_queues_priority(queues);
    step_scheduler_next(&decoder->scheduler, &decoder->step);
    if (decoder->step.batch.rows > 0)
        run_step(decoder);
    if (!priority || priority->finished || priority->job->failed)
        job_queues_pass_priority(queues);
}

/* Refused and cancelled jobs do not keep the first step from running, or a stream of them would hold up all others. */
static struct decode_report run_steps(struct decoder *decoder, int max_steps)
{
    struct report_arrays *arrays = &decoder->report;
    (void)report_endings(decoder);
    int64_t work = 0;
    for (int steps = 0, rows = 0; steps < max_steps && decoder->scheduler.queues.count > 0; steps++) {
        take_step(decoder);
        rows += decoder->step.batch.rows;
        work += decoder->step.work;
        if (report_endings(decoder) || rows >= MAX_STEP_ROWS || arrays->cell_count >= MAX_STEP_CELLS ||
            work >= decoder->scheduler.work.step_limit / 2)
            break;
    }
    struct decode_report report = {arrays->output_count, arrays->cell_count, arrays->ending_count,
                                   arrays->outputs,      arrays->cells,      arrays->endings};
    arrays->output_count = arrays->cell_count = arrays->ending_count = 0;
    return report;
}

struct decode_report decoder_run(struct decoder *decoder)
{
    return run_steps(decoder, MAX_STEPS_PER_CALL);
}

struct decode_report decoder_step(struct decoder *decoder)
{
    return run_steps(decoder, 1);
}
