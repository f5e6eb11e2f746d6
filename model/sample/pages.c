#include "model/sample/pages.h"

#include <stdlib.h>

#define MOST_PAGES ((size_t)1 << 24)

bool pages_create(struct pages *pages, const struct model *model, size_t budget, struct error *err)
{
    struct device *device = model->device;
    *pages = (struct pages){
        .device = device,
        .cache = {.layers = model->config.layers,
                  .heads = model->slice.heads.keys,
                  .head_size = model->config.head_size},
    };
    size_t page_size = device->kv_page_size(&pages->cache);
    int count = pages->cache.pages = collective_minimum(model->replica, (int)MIN(budget / page_size, MOST_PAGES));
    pages->cache.data = device->allocate(device, (size_t)count * page_size, err);
    pages->free = memory_new((size_t)count, sizeof *pages->free, err);
    while (pages->free && count > 0)
        pages->free[pages->free_count++] = --count;
    return collective_agree(model->replica, pages->cache.data && pages->free, err) ||
           fail_within(err, "the KV cache (see --kv-cache-memory)");
}

void pages_destroy(struct pages *pages)
{
    if (pages->device)
        pages->device->release(pages->device, pages->cache.data);
    free(pages->free);
}

static int pages_to_borrow(const struct sequence *sequence)
{
    return sequence_is_prompt(sequence) ? 0 : sequence->job->sequences[0].length / KV_PAGE;
}

int pages_missing(const struct sequence *sequence, int length)
{
    return CEIL_DIV(length, KV_PAGE) - MAX(sequence->page_count, pages_to_borrow(sequence));
}

void pages_grow(struct pages *pages, struct sequence *sequence, int length)
{
    const struct sequence *prompt = sequence->job->sequences;
    bool forks = sequence->page_count == 0 && sequence != prompt;
    if (forks) {
        sequence->page_count = sequence->borrowed = pages_to_borrow(sequence);
        sequence->cached = prompt->length;
        memcpy(sequence->pages, prompt->pages, (size_t)sequence->borrowed * sizeof *sequence->pages);
    }
    while (sequence->page_count < CEIL_DIV(length, KV_PAGE))
        sequence->pages[sequence->page_count++] = pages->free[--pages->free_count];
    if (forks && prompt->page_count > sequence->borrowed)
        pages->device->kv_copy_page(pages->device, &pages->cache, sequence->pages[sequence->borrowed],
                                    prompt->pages[sequence->borrowed]);
}

void pages_release(struct pages *pages, struct sequence *sequence)
{
    while (sequence->page_count > sequence->borrowed)
        pages->free[pages->free_count++] = sequence->pages[--sequence->page_count];
    sequence->page_count = sequence->borrowed = sequence->cached = 0;
}
