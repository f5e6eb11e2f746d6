#include "model/sample/decoder.h"

#include "base/log.h"
#include "base/text.h"
#include "model/sample/preemption.h"
#include "model/sample/step_pipeline.h"
#include "model/sample/step_scheduler.h"
#include "model/sample/token_bytes.h"
#include "model/vision/encodings.h"

#include <stdlib.h>
#include <string.h>

/* decoder_run returns after this many steps, or sooner once its steps add up to MAX_STEP_ROWS rows or half the work
 * that one step may have. Pipeline stages multiply these three limits, since they get through that much more in the
 * same time. It also returns once the report is half full. */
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
    struct token_strings token_bytes; /* for stop strings */
    bool has_token_bytes;
    struct error tokenizer_error;    /* why it has none */
    struct step_scheduler scheduler; /* has the jobs and the KV cache */
    uint64_t shrinks;                /* how many times the pool has taken memory back from the cache */
    struct step_pipeline pipeline;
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

static void drain_steps(void *context)
{
    step_pipeline_drain(&((struct decoder *)context)->pipeline);
}

struct decoder *decoder_create(struct model *model, const char *directory, struct error *err)
{
    struct decoder *decoder = memory_new(1, sizeof *decoder, err);
    if (decoder) {
        decoder->model = model;
        decoder->scheduler = (struct step_scheduler){model, .work = work_model_make(model), .max_rows = MAX_STEP_ROWS};
        TAILQ_INIT(&decoder->scheduler.queues.list);
    }
    bool ok = decoder && step_pipeline_create(&decoder->pipeline, model, &decoder->scheduler.cache.pages.copies, err);
    if (!collective_agree(model->replica, ok, err) || !ok || !cache_create(&decoder->scheduler.cache, model, err)) {
        decoder_destroy(decoder);
        return NULL;
    }
    model->pool.cache_owner = (struct cache_owner){decoder, memory_in_use, shrink_cache, drain_steps};
    decoder->has_token_bytes =
        token_bytes_load(directory, model->replica, &decoder->token_bytes, &decoder->tokenizer_error);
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
    image_cache_release(&scheduler->model->image_cache, job->encoding);
    job_queues_remove(&scheduler->queues, job);
    decode_job_destroy(job);
    scheduler->max_rows = MAX_STEP_ROWS;
}

static void remove_all_jobs(struct step_scheduler *scheduler)
{
    for (struct decode_job *job; (job = job_queues_next(&scheduler->queues, NULL));)
        remove_job(scheduler, job);
}

/* The steps in flight are still computed, because their pages are in the prefix cache already. */
void decoder_clear(struct decoder *decoder)
{
    step_pipeline_clear(&decoder->pipeline);
    remove_all_jobs(&decoder->scheduler);
}

void decoder_destroy(struct decoder *decoder)
{
    if (!decoder)
        return;
    decoder->model->pool.cache_owner = (struct cache_owner){0};
    step_pipeline_destroy(&decoder->pipeline);
    remove_all_jobs(&decoder->scheduler);
    cache_destroy(&decoder->scheduler.cache);
    token_strings_free(&decoder->token_bytes);
    free(decoder);
}

void decoder_add(struct decoder *decoder, const struct decode_request *request, const struct adapter *adapter)
{
    struct decode_job *job = NULL;
    struct error err;
    if (request->sampling.stop_string_count > 0 && !decoder->has_token_bytes)
        error_set(&err, ERROR_USER, "stop strings need the model's tokenizer, so give stop tokens instead: %s",
                  decoder->tokenizer_error.message);
    else
        job = decode_job_create(request, adapter, decoder->model->config.vocab_size, &err);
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

void decoder_forget_adapter(struct decoder *decoder, uint64_t cache_key)
{
    step_pipeline_drain(&decoder->pipeline);
    pages_invalidate_prefixes(&decoder->scheduler.cache.pages, cache_key);
}

/* Records that a step with a sequence's segment has begun, so that later steps go on from its end. */
static void advance(struct cache *cache, struct sequence *sequence, const struct segment *segment)
{
    sequence->computed += segment->rows;
    if (sequence_is_prompt(sequence) && sequence->computed % KV_PAGE == 0)
        cache_add_spare_state(cache); /* the state at this page boundary is about to be cached */
    pages_advance(&cache->pages, sequence, segment->position);
    if (sequence->finished) /* only with one stage is that known so soon */
        pages_release(&cache->pages, sequence);
}

static void report_outputs(struct decoder *decoder, const struct step *step)
{
    struct report_arrays *report = &decoder->report;
    int cell_count = step->outputs.first_cells[step->outputs.count];
    outputs_deliver(&step->outputs, &step->batch, &decoder->model->config, &decoder->token_bytes, report->cell_count,
                    report->outputs + report->output_count);
    memcpy(report->cells + report->cell_count, step->outputs.cells, (size_t)cell_count * sizeof *report->cells);
    report->output_count += step->outputs.count;
    report->cell_count += cell_count;
}

static struct decode_job *job_at(const struct step *step, int row)
{
    return step->sequences[batch_segment_from(&step->batch, row)]->job;
}

static void fail_job(struct decode_job *job, const struct error *cause)
{
    job->failed = true;
    job->error = *cause;
}

/* Returns whether the step has the encodings of its images. An image that cannot be encoded fails its job. */
static bool get_encodings(struct decoder *decoder, const struct step *step)
{
    const struct batch *batch = &step->batch;
    const struct image_rows *blamed;
    struct error err;
    if (encodings_get(decoder->model, &batch, 1, &blamed, &err))
        return true;
    encodings_release(decoder->model, batch);
    fail_job(job_at(step, blamed->first_row), &err);
    return false;
}

/* The first stage computes a step in the tick in which it begins, so then only an image with rows left is needed. */
static void release_encodings(struct decoder *decoder, struct step *step, bool has_begun)
{
    for (struct image_rows *rows = step->images; rows < step->images + step->batch.image_count; rows++) {
        struct decode_job *job = job_at(step, rows->first_row);
        image_cache_release(&decoder->model->image_cache, job->encoding);
        job->encoding = NULL;
        if (!has_begun || rows->first_token + rows->rows < token_grid_count(rows->image->grid)) {
            job->encoding = rows->encoding;
            rows->encoding = NULL;
        }
    }
    encodings_release(decoder->model, &step->batch);
}

/* Returns whether the step has its page tables and its pass buffer. If their memory does not fit, the next step is
 * smaller. A step of a single row that does not fit fails its job. */
static bool reserve_memory(struct decoder *decoder, struct step *step)
{
    struct error err;
    if (step_resolve_pages(step, &decoder->scheduler.cache.pages, decoder->model->replica, &err) &&
        step_pipeline_reserve(&decoder->pipeline, &err))
        return true;
    if (step->batch.rows > 1)
        step_scheduler_halve_rows(&decoder->scheduler, step->batch.rows);
    else
        fail_job(step->sequences[0]->job, &err);
    return false;
}

/* Returns whether the scheduled step can begin. If the encoder or the step takes memory from the cache for the pass
 * buffer, pages may move, and so the step is scheduled again. */
static bool prepare(struct decoder *decoder, struct step *step)
{
    uint64_t shrinks = decoder->shrinks;
    return step->batch.rows > 0 && get_encodings(decoder, step) && decoder->shrinks == shrinks &&
           reserve_memory(decoder, step) && decoder->shrinks == shrinks;
}

/* Runs one tick of the pipeline, in which the scheduled step begins if it can, and the oldest step ends. With one stage
 * they are the same step. */
static void run_tick(struct decoder *decoder, struct step *step)
{
    struct cache *cache = &decoder->scheduler.cache;
    bool begins = prepare(decoder, step);
    if (begins)
        outputs_begin(&step->outputs, &step->batch);
    const struct step *ended = step_pipeline_tick(&decoder->pipeline, begins);
    release_encodings(decoder, step, begins);
    if (ended)
        report_outputs(decoder, ended);
    for (int i = 0; begins && i < step->batch.segment_count; i++) {
        step->sequences[i]->job->rows_in_flight += step->segments[i].rows;
        advance(cache, step->sequences[i], &step->segments[i]);
    }
    for (int i = 0; ended && i < ended->batch.segment_count; i++) {
        ended->sequences[i]->job->rows_in_flight -= ended->segments[i].rows;
        if (ended->sequences[i]->finished)
            pages_release(&cache->pages, ended->sequences[i]);
    }
}

/* Removes the jobs that have ended and are in no step in flight, and returns whether there were any. */
static bool report_endings(struct decoder *decoder)
{
    struct report_arrays *report = &decoder->report;
    int before = report->ending_count;
    struct job_queues *queues = &decoder->scheduler.queues;
    for (struct decode_job *job = job_queues_next(queues, NULL), *next; job; job = next) {
        next = job_queues_next(queues, job);
        if (!decode_job_has_ended(job))
            continue;
        if (job->rows_in_flight > 0 || report->ending_count == COUNT_OF(report->endings)) {
            release_job(&decoder->scheduler.cache, job);
            continue;
        }
        report->endings[report->ending_count++] =
            (struct decode_ending){job->id, job->cached_tokens, job->failed, job->error};
        remove_job(&decoder->scheduler, job);
    }
    return report->ending_count > before;
}

static void take_step(struct decoder *decoder, struct step *step)
{
    struct job_queues *queues = &decoder->scheduler.queues;
    const struct sequence *priority = job_queues_priority(queues);
    step_scheduler_next(&decoder->scheduler, step);
    run_tick(decoder, step);
    if (!priority || priority->finished || priority->job->failed)
        job_queues_pass_priority(queues);
}

/* Refused and cancelled jobs do not keep the first step from running, or a stream of them would hold up all others. */
static struct decode_report run_steps(struct decoder *decoder, int max_steps)
{
    struct report_arrays *arrays = &decoder->report;
    (void)report_endings(decoder);
    int stages = decoder->model->shard.stages;
    int64_t work = 0;
    for (int steps = 0, rows = 0; steps < max_steps && decoder->scheduler.queues.count > 0; steps++) {
        struct step *step = step_pipeline_next(&decoder->pipeline);
        take_step(decoder, step);
        rows += step->batch.rows;
        work += step->work;
        if (report_endings(decoder) || arrays->output_count >= MAX_STEP_ROWS || arrays->cell_count >= MAX_STEP_CELLS ||
            rows / stages >= MAX_STEP_ROWS || work / stages >= decoder->scheduler.work.step_limit / 2)
            break;
    }
    struct decode_report report = {arrays->output_count, arrays->cell_count, arrays->ending_count,
                                   arrays->outputs,      arrays->cells,      arrays->endings};
    arrays->output_count = arrays->cell_count = arrays->ending_count = 0;
    return report;
}

struct decode_report decoder_run(struct decoder *decoder)
{
    return run_steps(decoder, MAX_STEPS_PER_CALL * decoder->model->shard.stages);
}

struct decode_report decoder_step(struct decoder *decoder)
{
    return run_steps(decoder, 1);
}
