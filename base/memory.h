/* Checked allocation and the arithmetic of sizes. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <sys/param.h> /* MIN and MAX */

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CEIL_DIV(value, unit) (((value) + (unit)-1) / (unit))
#define ROUND_UP(value, unit) (CEIL_DIV(value, unit) * (unit))

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* `count` zeroed items, to be freed with free(). A count of zero succeeds. */
void *memory_new(size_t count, size_t size, struct error *err);

/* Allocations that are freed together. A zeroed arena is empty. */
struct arena {
    struct arena_block *blocks;
};

void *arena_new(struct arena *arena, size_t count, size_t size, struct error *err);
void *arena_copy(struct arena *arena, const void *items, size_t count, size_t size, struct error *err);
char *arena_copy_text(struct arena *arena, const char *text, struct error *err);
void arena_free(struct arena *arena);
