#include "model/sample/step.h"

#include "model/sample/job_queues.h"

#include <stdlib.h>

#define MIN_ADDRESSES ((size_t)4096)
#define MAX_KEPT_ADDRESSES ((size_t)1 << 17) /* more are freed once a step needs only a small part of them */

void step_clear(struct step *step, const struct pages *pages)
{
    outputs_clear(&step->outputs);
    step->work = 0;
    step->batch = (struct batch){.segments = step->segments,
                                 .tokens = step->tokens,
                                 .positions = step->positions,
                                 .adapters = step->adapters,
                                 .preceding_tokens = step->preceding_tokens,
                                 .images = step->images,
                                 .paged = true,
                                 .kv_plane_stride = page_pool_plane_stride(&pages->pools[PAGE_FULL]),
                                 .window_pages = pages->window > 0 ? step->window_pages : NULL,
                                 .window_plane_stride = page_pool_plane_stride(&pages->pools[PAGE_WINDOW])};
}

void step_add_segment(struct step *step, struct sequence *sequence)
{
    struct batch *batch = &step->batch;
    step->segments[batch->segment_count] = (struct segment){batch->rows, sequence->chosen_rows, sequence->computed, -1,
                                                            .state = sequence->state ? sequence->state->data : NULL};
    for (int i = 0; i < MIN(sequence->computed, MAX_NGRAM_SIZE - 1); i++)
        step->preceding_tokens[batch->segment_count].back[i] = sequence_token(sequence, sequence->computed - 1 - i);
    step->sequences[batch->segment_count++] = sequence;
    struct input_images images = sequence->job->sampling.images;
    batch->image_count +=
        batch_add_images(images, sequence->job->queue->tenant, sequence->computed, sequence->chosen_rows, batch->rows,
                         step->images + batch->image_count, step->rotary_positions);
    if (images.count > 0)
        batch->rotary_positions = step->rotary_positions;
    for (int position = sequence->computed; position < sequence->computed + sequence->chosen_rows; position++) {
        int row = batch->rows++;
        step->tokens[row] = sequence_token(sequence, position);
        step->positions[row] = position;
        step->adapters[row] = sequence->job->adapter;
        outputs_add_if_needed(&step->outputs, row, sequence, position);
    }
    sequence->chosen_rows = 0;
    sequence->job->prefill_begun = true;
}

void step_free(struct step *step)
{
    free((void *)step->addresses);
    step->addresses = NULL;
    step->address_capacity = 0;
}

/* Every rank has the same capacity, so all of them allocate or none does. */
static bool reserve_addresses(struct step *step, size_t count, struct communicator *replica, struct error *err)
{
    size_t capacity = MAX(2 * count, MIN_ADDRESSES);
    if (count <= step->address_capacity && step->address_capacity <= MAX(4 * capacity, MAX_KEPT_ADDRESSES))
        return true;
    step_free(step);
    step->addresses = (void **)memory_new(capacity, sizeof *step->addresses, err);
    if (!collective_agree(replica, step->addresses != NULL, err))
        return fail_within(err, "the page tables of a step");
    step->address_capacity = capacity;
    return true;
}

static int table_length(const struct segment *segment)
{
    return CEIL_DIV(segment->position + segment->rows, KV_PAGE);
}

bool step_resolve_pages(struct step *step, const struct pages *pages, struct communicator *replica, struct error *err)
{
    size_t count = 0;
    for (int i = 0; i < step->batch.segment_count; i++)
        count += (size_t)table_length(&step->segments[i]) * (pages->window > 0 ? PAGE_KINDS : 1);
    if (!reserve_addresses(step, count, replica, err))
        return false;
    void **table = step->addresses;
    for (int i = 0; i < step->batch.segment_count; i++) {
        int length = table_length(&step->segments[i]);
        step->segments[i].pages = table;
        pages_list_addresses(pages, step->sequences[i], PAGE_FULL, length, table);
        table += length;
        if (pages->window == 0)
            continue;
        step->window_pages[i] = table;
        pages_list_addresses(pages, step->sequences[i], PAGE_WINDOW, length, table);
        table += length;
    }
    return true;
}
