#include "model/sample/decoder.h"

#include "base/log.h"
#include "base/text.h"
#include "model/pass/unembed.h"
#include "model/sample/cache.h"
#include "model/sample/graphs.h"
#include "model/sample/outputs.h"
#include "model/transformer/transformer.h"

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
    struct cache cache;
    int most_rows;    /* of a step: fewer than STEP_ROWS while memory is short */
    uint64_t shrinks; /* how often the cache has given memory back */
    struct graphs graphs;
    struct decode_job_list jobs;
    struct step step;
};

/* The next sequence towards the oldest, or NULL. Within a job the prompt's is the oldest. */
static struct sequence *next_older(struct sequence *sequence)
{
    if (!sequence_is_prompt(sequence))
        return sequence - 1;
    struct decode_job *job = TAILQ_PREV(sequence->job, decode_job_list, link);
    return job ? job->sequences + job->sampling.sample_count : NULL;
}

static struct sequence *youngest(struct decoder *decoder)
{
    struct decode_job *job = TAILQ_LAST(&decoder->jobs, decode_job_list);
    return job ? job->sequences + job->sampling.sample_count : NULL;
}

static size_t memory_needed(const void *context)
{
    return cache_needed(&((const struct decoder *)context)->cache);
}

static void give_memory_back(void *context, size_t limit)
{
    struct decoder *decoder = context;
    log_debug("the KV cache shrinks to %s, and its sequences hold %s", text_size((double)limit).text,
              text_size((double)cache_needed(&decoder->cache)).text);
    for (struct sequence *victim = youngest(decoder); victim && cache_needed(&decoder->cache) > limit;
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
        decoder->most_rows = STEP_ROWS;
        TAILQ_INIT(&decoder->jobs);
    }
    if (!collective_agree(model->replica, decoder != NULL, err) || !decoder ||
        !cache_create(&decoder->cache, model, err)) {
        decoder_destroy(decoder);
        return NULL;
    }
    model->pool.cache_owner = (struct cache_owner){decoder, memory_needed, give_memory_back};
    decoder->detokenizer = detokenizer_load(directory, model->config.vocab_size, &decoder->why_no_detokenizer);
    return decoder;
}

void decoder_destroy(struct decoder *decoder)
{
    if (!decoder)
        return;
    graphs_clear(&decoder->graphs, decoder->model->device);
    for (struct sequence *sequence = youngest(decoder); sequence; sequence = next_older(sequence))
        pages_release(&decoder->cache.pages, sequence);
    decode_job_list_destroy(&decoder->jobs);
    cache_destroy(&decoder->cache);
    decoder->model->pool.cache_owner = (struct cache_owner){0};
    detokenizer_destroy(decoder->detokenizer);
    free(decoder);
}

bool decoder_add(struct decoder *decoder, const struct decode_request *order, const struct adapter *adapter,
                 struct error *err)
{
    struct decode_job *job = NULL;
    if (order->sampling.stop_string_count > 0 && !decoder->detokenizer)
        error_set(err, ERROR_USER, "stop strings need the model's tokenizer, so give stop tokens instead: %s",
                  decoder->why_no_detokenizer.message);
    else
        job = decode_job_create(order, adapter, err);
    if (!collective_agree(decoder->model->replica, job != NULL, err) || !job) {
        decode_job_destroy(job);
        return false;
    }
    if (TAILQ_EMPTY(&decoder->jobs))
        decoder->model->pool.step_reserve = decoder->model->pool.training_reserve = 0;
    if (order->urgent)
        TAILQ_INSERT_HEAD(&decoder->jobs, job, link);
    else
        TAILQ_INSERT_TAIL(&decoder->jobs, job, link);
    return true;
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

void decoder_forget(struct decoder *decoder, uint64_t cache_key)
{
    pages_forget(&decoder->cache.pages, cache_key);
}

/* Frees the pages of sequences younger than `elder`, youngest first, until there are enough for it. */
static bool evict_for(struct decoder *decoder, const struct sequence *elder)
{
    for (struct sequence *victim = youngest(decoder); !cache_provide(&decoder->cache, elder, 0);
         victim = next_older(victim)) {
        if (victim == elder)
            return false;
        pages_release(&decoder->cache.pages, victim);
    }
    return true;
}

static void fail_for_room(const struct decoder *decoder, struct sequence *sequence)
{
    const struct cache *cache = &decoder->cache;
    size_t needed = cache_needed_alone(cache, sequence), limit = cache_limit(cache);
    const char *advice = limit == cache->budget ? "raise --kv-cache-memory"
                         : needed <= limit      ? "see whether another program is using the memory"
                         : decoder->model->device->memory
                             ? "raise --ranks-per-replica, or lower --adapter-memory"
                             : "raise --host-memory or --ranks-per-replica, or lower --adapter-memory";
    sequence->job->failed = true;
    error_set(&sequence->job->error, ERROR_SERVER,
              "a sequence of %d tokens does not fit in the KV cache: it needs %s, and the cache may have %s; %s",
              sequence->length + 1, text_size((double)needed).text, text_size((double)limit).text, advice);
}

/* Until the next job finishes, a step has at most half that many rows, and so needs less workspace. */
static void halve_steps(struct decoder *decoder, int rows)
{
    decoder->most_rows = rows / 2;
    log_debug("memory is short, so a step of decoding has %d rows at most", decoder->most_rows);
}

/* For a sequence that is alone and still lacks room, the cache takes what it has been leaving for workspaces. Sampling
 * then takes turns with training, and if need be goes in smaller steps. */
static bool provide_from_reserves(struct decoder *decoder, const struct sequence *sequence)
{
    struct memory_pool *pool = &decoder->model->pool;
    pool->training_reserve = 0;
    if (cache_provide(&decoder->cache, sequence, 0))
        return true;
    if (decoder->most_rows == 1)
        return false;
    size_t step_reserve = pool->step_reserve;
    pool->step_reserve = 0;
    bool found = cache_provide(&decoder->cache, sequence, 0);
    if (found)
        halve_steps(decoder, decoder->most_rows);
    else
        pool->step_reserve = step_reserve;
    return found;
}

static bool find_pages(struct decoder *decoder, struct sequence *sequence)
{
    int missing = pages_missing(sequence), running = decoder->step.batch.segment_count;
    /* A newcomer leaves a page for each of its elders, or it would soon be evicted again. */
    bool waits = (sequence->page_count == 0 || sequence_is_prompt(sequence)) && missing > 0 && running > 0;
    bool found = waits ? cache_provide(&decoder->cache, sequence, running) : evict_for(decoder, sequence);
    found = found || (running == 0 && provide_from_reserves(decoder, sequence));
    if (found)
        pages_grow(&decoder->cache.pages, sequence);
    else if (running == 0)
        fail_for_room(decoder, sequence);
    return found;
}

static bool has_room_for_a_row(const struct decoder *decoder)
{
    return decoder->step.batch.rows < decoder->most_rows && outputs_have_room(&decoder->step.outputs);
}

/* Returns false if the step can take no more. */
static bool enlist(struct decoder *decoder, struct sequence *sequence)
{
    struct step *step = &decoder->step;
    struct batch *batch = &step->batch;
    if (!has_room_for_a_row(decoder) || batch->segment_count == DECODER_STEP_SEQUENCES ||
        !find_pages(decoder, sequence))
        return false;
    struct segment *segment = &step->segments[batch->segment_count];
    *segment = (struct segment){batch->rows,
                                0,
                                sequence->cached,
                                -1,
                                .pages = sequence->addresses,
                                .state = sequence->state ? sequence->state->data : NULL};
    step->members[batch->segment_count++] = sequence;
    int stop = pages_next_stop(&decoder->cache.pages, sequence);
    for (int position = sequence->cached; position < stop && has_room_for_a_row(decoder); position++, segment->rows++) {
        int row = batch->rows++;
        step->tokens[row] = sequence_token(sequence, position);
        step->positions[row] = position;
        step->adapters[row] = sequence->job->adapter;
        outputs_consider(&step->outputs, row, sequence, position);
    }
    return true;
}

static bool enlist_job(struct decoder *decoder, struct decode_job *job)
{
    struct sequence *prompt = job->sequences;
    if (prompt->page_count == 0) {
        if (prompt->length >= KV_PAGE)
            cache_provide_state(&decoder->cache);
        pages_recall(&decoder->cache.pages, prompt, MIN(prompt->length, job->first_output));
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
    outputs_clear(&step->outputs);
    step->batch = (struct batch){.segments = step->segments,
                                 .tokens = step->tokens,
                                 .positions = step->positions,
                                 .adapters = step->adapters,
                                 .paged = true,
                                 .kv_plane_stride = pages_plane_stride(&decoder->cache.pages)};
    for (struct decode_job *job = TAILQ_FIRST(&decoder->jobs); job && enlist_job(decoder, job);)
        job = TAILQ_NEXT(job, link);
    for (int i = 0; i < step->batch.segment_count; i++)
        pages_locate(&decoder->cache.pages, step->members[i]);
    outputs_attach(&step->outputs, &step->batch, unembed_chunk_rows(decoder->model, step->outputs.chooses));
    step->batch.replayable = graphs_suit(decoder->model, &step->batch);
}

static void advance(struct decoder *decoder, struct sequence *sequence, const struct segment *segment)
{
    sequence->cached += segment->rows;
    if (sequence_is_prompt(sequence) && sequence->cached % KV_PAGE == 0)
        cache_provide_state(&decoder->cache); /* for a checkpoint */
    pages_remember(&decoder->cache.pages, sequence, segment->position);
    if (sequence->finished)
        pages_release(&decoder->cache.pages, sequence);
}

static void run_step(struct decoder *decoder)
{
    const struct step *step = &decoder->step;
    struct pass pass;
    struct error err;
    uint64_t shrinks = decoder->shrinks;
    if (!transformer_begin(&pass, decoder->model, &step->batch, &err)) {
        if (step->batch.rows > 1) {
            halve_steps(decoder, step->batch.rows);
        } else {
            step->members[0]->job->failed = true;
            step->members[0]->job->error = err;
        }
        return;
    }
    if (decoder->shrinks != shrinks)
        return; /* its workspace has taken memory from the cache, so the step has to be planned again */
    graphs_run(&decoder->graphs, &pass);
    if (step->outputs.count > 0)
        outputs_deliver(&step->outputs, &step->batch, unembed_fetch(&pass), &decoder->model->config,
                        decoder->detokenizer);
    for (int i = 0; i < step->batch.segment_count; i++)
        advance(decoder, step->members[i], &step->segments[i]);
}

static void retire_jobs(struct decoder *decoder, struct decode_job_list *finished)
{
    for (struct decode_job *job = TAILQ_FIRST(&decoder->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->unfinished > 0 && !job->failed)
            continue;
        for (int i = job->sampling.sample_count; i >= 0; i--)
            pages_release(&decoder->cache.pages, &job->sequences[i]);
        TAILQ_REMOVE(&decoder->jobs, job, link);
        TAILQ_INSERT_TAIL(finished, job, link);
        decoder->most_rows = STEP_ROWS;
    }
}

int decoder_step(struct decoder *decoder, struct decode_job_list *finished)
{
    plan_step(decoder);
    if (decoder->step.batch.rows > 0)
        run_step(decoder);
    retire_jobs(decoder, finished);
    return decoder->step.batch.rows;
}

void decoder_run(struct decoder *decoder, struct decode_job_list *finished)
{
    retire_jobs(decoder, finished);
    for (int steps = 0, rows = 0;
         steps < SLICE_STEPS && rows < STEP_ROWS && !TAILQ_EMPTY(&decoder->jobs) && TAILQ_EMPTY(finished); steps++)
        rows += decoder_step(decoder, finished);
}
