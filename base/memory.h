/* Allocation that reports errors and checks for overflow, arenas, and macros for sizes. */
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

/* Returns `count` zeroed elements of `size` bytes, which the caller frees with free(), or NULL with an error. A count
 * of zero succeeds. */
void *memory_new(size_t count, size_t size, struct error *err);

/* An arena owns allocations that arena_free frees together. A zeroed arena is empty. arena_new zeroes its memory, like
 * memory_new. */
struct arena {
    struct arena_block *blocks;
};

void *arena_new(struct arena *arena, size_t count, size_t size, struct error *err);
void *arena_copy(struct arena *arena, const void *items, size_t count, size_t size, struct error *err);
char *arena_copy_text(struct arena *arena, const char *text, struct error *err);
void arena_free(struct arena *arena);
