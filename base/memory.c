#include "base/memory.h"

#include "base/text.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct arena_block {
    struct arena_block *next;
    max_align_t data[];
};

static void *allocate(size_t header, size_t count, size_t size, struct error *err)
{
    bool representable = size == 0 || count < (PTRDIFF_MAX - header) / size;
    void *memory = representable ? calloc(1, MAX(header + count * size, 1)) : NULL;
    if (!memory)
        error_set(err, ERROR_SERVER, "out of memory: cannot allocate %s", text_size((double)count * (double)size).text);
    return memory;
}

void *memory_new(size_t count, size_t size, struct error *err)
{
    return allocate(0, count, size, err);
}

void *arena_new(struct arena *arena, size_t count, size_t size, struct error *err)
{
    struct arena_block *block = allocate(sizeof *block, count, size, err);
    if (!block)
        return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    return block->data;
}

void *arena_copy(struct arena *arena, const void *items, size_t count, size_t size, struct error *err)
{
    void *copy = arena_new(arena, count, size, err);
    if (copy && count > 0)
        memcpy(copy, items, count * size);
    return copy;
}

char *arena_copy_text(struct arena *arena, const char *text, struct error *err)
{
    return arena_copy(arena, text, strlen(text) + 1, 1, err);
}

void arena_free(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
}
