#include "model/sample/decoder.h"

#include "base/log.h"
#include "base/text.h"
#include "model/pass/unembed.h"
#include "model/sample/cache.h"
#include "model/sample/graphs.h"
#include "model/sample/outputs.h"
#include "model/transformer/transformer.h"

#include <stdlib.h>
#include <string.h>

/* decoder_run returns after this many steps, or sooner once its steps add up to MAX_STEP_ROWS rows or MAX_STEP_CELLS
 * cells. */
#define MAX_STEPS_PER_CALL 16

/* The arrays behind a report, which together take less than 2 MiB. They have room for one more step whenever
 * decoder_run goes on. A job whose ending does not fit stays for the next report. */
struct report_arrays {
    int output_count, cell_count, ending_count;
    struct decode_output outputs[2 * MAX_STEP_ROWS];
    struct cell cells[2 * MAX_STEP_CELLS];
    struct decode_ending endings[DECODER_MAX_ADDED + DECODER_MAX_STEP_SEQUENCES];
};

/* The batch of one step, and the arrays that it points at. Segment i belongs to sequences[i]. */
struct step {
    struct batch batch;
    struct segment segments[DECODER_MAX_STEP_SEQUENCES];
    struct sequence *sequences[DECODER_MAX_STEP_SEQUENCES];
    int32_t tokens[MAX_STEP_ROWS], positions[MAX_STEP_ROWS];
    const struct adapter *adapters[MAX_STEP_ROWS];
    struct outputs outputs;
};

struct decoder {
    struct model *model;
    struct detokenizer *detokenizer;
    struct error detokenizer_error; /* why `detokenizer` is NULL */
    struct cache cache;
    int max_rows;     /* of a step; below MAX_STEP_ROWS while memory is short */
    uint64_t shrinks; /* how many times the pool has taken memory back from the cache */
    struct graphs graphs;
    struct decode_job_list jobs; /* the oldest first */
    struct step step;
    struct report_arrays report;
};

/* Returns the next older sequence, or NULL. Within a job, the prompt's sequence is the oldest. */
static struct sequence *next_older(struct sequence *sequence)
{
    if (!sequence_is_prompt(sequence))
        return sequence - 1;
    struct decode_job *job = TAILQ_PREV(sequence->job, decode_job_list, link);
    return job ? job->sequences + job->sampling.completion_count : NULL;
}

static struct sequence *youngest(struct decoder *decoder)
{
    struct decode_job *job = TAILQ_LAST(&decoder->jobs, decode_job_list);
    return job ? job->sequences + job->sampling.completion_count : NULL;
}

static size_t memory_in_use(const void *context)
{
    return cache_in_use(&((const struct decoder *)context)->cache);
}

/* The memory pool calls this to take memory back. It preempts sequences, youngest first, until the rest fit in `limit`
 * bytes. */
static void shrink_cache(void *context, size_t limit)
{
    struct decoder *decoder = context;
    log_debug("the KV cache shrinks to %s, and its sequences hold %s", text_size((double)limit).text,
              text_size((double)cache_in_use(&decoder->cache)).text);
    for (struct sequence *victim = youngest(decoder); victim && cache_in_use(&decoder->cache) > limit;
         victim = next_older(victim))
        pages_release(&decoder->cache.pages, victim);
    cache_shrink(&decoder->cache, limit);
    decoder->shrinks++;
}

struct decoder *decoder_create(struct model *model, const char *directory, struct error *err)
{
    struct decoder *decoder = memory_new(1, sizeof *decoder, err);
    if (decoder) {
        decoder->model = model;
        decoder->max_rows = MAX_STEP_ROWS;
        TAILQ_INIT(&decoder->jobs);
    }
    if (!collective_agree(model->replica, decoder != NULL, err) || !decoder ||
        !cache_create(&decoder->cache, model, err)) {
        decoder_destroy(decoder);
        return NULL;
    }
    model->pool.cache_owner = (struct cache_owner){decoder, memory_in_use, shrink_cache};
    decoder->detokenizer = detokenizer_load(directory, model->config.vocab_size, &decoder->detokenizer_error);
    return decoder;
}

static void remove_job(struct decoder *decoder, struct decode_job *job)
{
    for (int i = job->sampling.completion_count; i >= 0; i--)
        pages_release(&decoder->cache.pages, &job->sequences[i]);
    TAILQ_REMOVE(&decoder->jobs, job, link);
    decode_job_destroy(job);
    decoder->max_rows = MAX_STEP_ROWS;
}

void decoder_clear(struct decoder *decoder)
{
    for (struct decode_job *job = TAILQ_FIRST(&decoder->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        remove_job(decoder, job);
    }
}

void decoder_destroy(struct decoder *decoder)
{
    if (!decoder)
        return;
    graphs_clear(&decoder->graphs, decoder->model->device);
    decoder_clear(decoder);
    cache_destroy(&decoder->cache);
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
    if (!collective_agree(decoder->model->replica, job != NULL, &err) || !job) {
        decode_job_destroy(job);
        decoder->report.endings[decoder->report.ending_count++] = (struct decode_ending){request->id, 0, true, err};
        return;
    }
    if (TAILQ_EMPTY(&decoder->jobs))
        decoder->model->pool.decode_headroom = decoder->model->pool.training_headroom = 0;
    if (request->urgent)
        TAILQ_INSERT_HEAD(&decoder->jobs, job, link);
    else
        TAILQ_INSERT_TAIL(&decoder->jobs, job, link);
}

void decoder_cancel(struct decoder *decoder, uint64_t id)
{
    struct decode_job *job;
    TAILQ_FOREACH (job, &decoder->jobs, link) {
        if (job->id == id) {
            job->failed = true;
            error_set(&job->error, ERROR_USER, "the request was cancelled");
        }
    }
}

void decoder_invalidate_prefixes(struct decoder *decoder, uint64_t cache_key)
{
    pages_invalidate_prefixes(&decoder->cache.pages, cache_key);
}

/* Preempts younger sequences, youngest first, until the cache can hold `sequence`. Returns false if it still cannot. */
static bool preempt_for(struct decoder *decoder, const struct sequence *sequence)
{
    for (struct sequence *victim = youngest(decoder); !cache_reserve(&decoder->cache, sequence, 0);
         victim = next_older(victim)) {
        if (victim == sequence)
            return false;
        pages_release(&decoder->cache.pages, victim);
    }
    return true;
}

static void fail_cache_too_small(const struct decoder *decoder, struct sequence *sequence)
{
    const struct cache *cache = &decoder->cache;
    size_t needed = cache_min_size(cache, sequence), limit = cache_limit(cache);
    const char *advice = limit == cache->budget ? "raise --kv-cache-memory"
                         : needed <= limit      ? "see whether another program is using the memory"
                         : device_is_gpu(decoder->model->device)
                             ? "raise --ranks-per-replica, or lower --adapter-memory"
                             : "raise --host-memory or --ranks-per-replica, or lower --adapter-memory";
    sequence->job->failed = true;
    error_set(&sequence->job->error, ERROR_SERVER,
              "a sequence of %d tokens does not fit in the KV cache: it needs %s, and the cache may have %s; %s",
              sequence->length + 1, text_size((double)needed).text, text_size((double)limit).text, advice);
}

/* Limits steps to half of `rows` until the next job finishes, so that they need a smaller pass buffer. */
static void halve_max_rows(struct decoder *decoder, int rows)
{
    decoder->max_rows = rows / 2;
    log_debug("memory is short, so a step of decoding has %d rows at most", decoder->max_rows);
}

/* The last resort for a sequence that does not fit even alone: the cache grows into the headroom that it has been
 * leaving free for the pass buffer (model/memory/pool.h). It takes `training_headroom` first, so the next training pass
 * may preempt sequences to get that memory back. If that is not enough, it takes `decode_headroom` too, and halves the
 * rows of a step so that the step needs a smaller pass buffer. */
static bool take_headroom(struct decoder *decoder, const struct sequence *sequence)
{
    struct memory_pool *pool = &decoder->model->pool;
    pool->training_headroom = 0;
    if (cache_reserve(&decoder->cache, sequence, 0))
        return true;
    if (decoder->max_rows == 1)
        return false;
    size_t decode_headroom = pool->decode_headroom;
    pool->decode_headroom = 0;
    bool found = cache_reserve(&decoder->cache, sequence, 0);
    if (found)
        halve_max_rows(decoder, decoder->max_rows);
    else
        pool->decode_headroom = decode_headroom;
    return found;
}

/* Gives a sequence the pages and the state that its tokens need. If that is impossible even though the step is empty,
 * the sequence's job fails. */
static bool allocate_pages(struct decoder *decoder, struct sequence *sequence)
{
    int missing = pages_missing(sequence), scheduled = decoder->step.batch.segment_count;
    /* A prompt, or a completion that has no pages yet, may preempt others only as the first sequence of the step.
     * Otherwise it must leave a free page for each sequence already in the step, since it would itself be preempted as
     * soon as one of those needed a page. */
    bool must_not_preempt = (sequence->page_count == 0 || sequence_is_prompt(sequence)) && missing > 0 && scheduled > 0;
    bool found =
        must_not_preempt ? cache_reserve(&decoder->cache, sequence, scheduled) : preempt_for(decoder, sequence);
    found = found || (scheduled == 0 && take_headroom(decoder, sequence));
    if (found)
        pages_allocate(&decoder->cache.pages, sequence);
    else if (scheduled == 0)
        fail_cache_too_small(decoder, sequence);
    return found;
}

static bool can_add_row(const struct decoder *decoder)
{
    return decoder->step.batch.rows < decoder->max_rows && outputs_can_add_row(&decoder->step.outputs);
}

/* Adds a segment with as many of the sequence's uncomputed tokens as fit. Returns false if the step can take no more
 * sequences. */
static bool schedule_sequence(struct decoder *decoder, struct sequence *sequence)
{
    struct step *step = &decoder->step;
    struct batch *batch = &step->batch;
    if (!can_add_row(decoder) || batch->segment_count == DECODER_MAX_STEP_SEQUENCES ||
        !allocate_pages(decoder, sequence))
        return false;
    struct segment *segment = &step->segments[batch->segment_count];
    *segment = (struct segment){batch->rows,
                                0,
                                sequence->computed,
                                -1,
                                .pages = sequence->addresses,
                                .state = sequence->state ? sequence->state->data : NULL};
    step->sequences[batch->segment_count++] = sequence;
    int end = pages_segment_end(&decoder->cache.pages, sequence);
    for (int position = sequence->computed; position < end && can_add_row(decoder); position++, segment->rows++) {
        int row = batch->rows++;
        step->tokens[row] = sequence_token(sequence, position);
        step->positions[row] = position;
        step->adapters[row] = sequence->job->adapter;
        outputs_add_if_needed(&step->outputs, row, sequence, position);
    }
    return true;
}

/* Adds a job's prompt to the step or, once the prompt is computed, its unfinished completions. Returns false if the
 * step can take no more sequences. */
static bool schedule_job(struct decoder *decoder, struct decode_job *job)
{
    struct sequence *prompt = job->sequences;
    if (decode_job_has_ended(job))
        return true;
    if (prompt->page_count == 0) {
        /* A model with recurrent layers needs a spare state slot to resume from a cached state. */
        if (prompt->length >= KV_PAGE)
            cache_add_spare_state(&decoder->cache);
        /* The match stops at `next_output`, because cached positions are not computed and so yield no logits. */
        pages_match_prefix(&decoder->cache.pages, prompt, job->next_output);
        if (!job->prefill_begun)
            job->cached_tokens = prompt->computed;
    }
    if (prompt->computed < prompt->length) {
        if (!schedule_sequence(decoder, prompt))
            return false;
        job->prefill_begun = true;
        return true;
    }
    for (struct sequence *completion = prompt + 1; completion <= prompt + job->sampling.completion_count; completion++)
        if (!completion->finished && !schedule_sequence(decoder, completion))
            return false;
    return true;
}

/* Builds the next step's batch from the oldest jobs. */
static void schedule_step(struct decoder *decoder)
{
    struct step *step = &decoder->step;
    outputs_clear(&step->outputs);
    step->batch = (struct batch){.segments = step->segments,
                                 .tokens = step->tokens,
                                 .positions = step->positions,
                                 .adapters = step->adapters,
                                 .paged = true,
                                 .kv_plane_stride = pages_plane_stride(&decoder->cache.pages)};
    for (struct decode_job *job = TAILQ_FIRST(&decoder->jobs); job && schedule_job(decoder, job);)
        job = TAILQ_NEXT(job, link);
    for (int i = 0; i < step->batch.segment_count; i++)
        pages_resolve_addresses(&decoder->cache.pages, step->sequences[i]);
    outputs_attach(&step->outputs, &step->batch, unembed_chunk_rows(decoder->model, step->outputs.chooses_tokens));
    step->batch.padded_for_graph = graphs_can_run(decoder->model, &step->batch);
}

/* Records that a step has computed a sequence's segment. */
static void advance(struct decoder *decoder, struct sequence *sequence, const struct segment *segment)
{
    sequence->computed += segment->rows;
    if (sequence_is_prompt(sequence) && sequence->computed % KV_PAGE == 0)
        cache_add_spare_state(&decoder->cache); /* the state at this page boundary is about to be cached */
    pages_add_to_prefix_cache(&decoder->cache.pages, sequence, segment->position);
    if (sequence->finished)
        pages_release(&decoder->cache.pages, sequence);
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
    if (!transformer_begin(&pass, decoder->model, &step->batch, &err)) {
        if (step->batch.rows > 1) {
            halve_max_rows(decoder, step->batch.rows);
        } else {
            step->sequences[0]->job->failed = true;
            step->sequences[0]->job->error = err;
        }
        return;
    }
    if (decoder->shrinks != shrinks)
        return; /* the pass buffer took memory from the cache, so pages may have moved: schedule the step again */
    graphs_run(&decoder->graphs, &pass); /* the forward pass and the unembedding, with or without a graph */
    if (step->outputs.count > 0)
        report_outputs(decoder, unembed_download_cells(&pass));
    for (int i = 0; i < step->batch.segment_count; i++)
        advance(decoder, step->sequences[i], &step->segments[i]);
}

/* Removes the jobs that have ended, and returns whether there were any. */
static bool report_endings(struct decoder *decoder)
{
    struct report_arrays *report = &decoder->report;
    int before = report->ending_count;
    for (struct decode_job *job = TAILQ_FIRST(&decoder->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!decode_job_has_ended(job) || report->ending_count == COUNT_OF(report->endings))
            continue;
        report->endings[report->ending_count++] =
            (struct decode_ending){job->id, job->cached_tokens, job->failed, job->error};
        remove_job(decoder, job);
    }
    return report->ending_count > before;
}

/* Refused and cancelled jobs do not keep the first step from running, or a stream of them would hold up all others. */
static struct decode_report run_steps(struct decoder *decoder, int max_steps)
{
    struct report_arrays *arrays = &decoder->report;
    (void)report_endings(decoder);
    for (int steps = 0, rows = 0; steps < max_steps && rows < MAX_STEP_ROWS && arrays->cell_count < MAX_STEP_CELLS &&
                                  !TAILQ_EMPTY(&decoder->jobs);
         steps++, rows += decoder->step.batch.rows) {
        schedule_step(decoder);
        if (decoder->step.batch.rows > 0)
            run_step(decoder);
        if (report_endings(decoder))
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
