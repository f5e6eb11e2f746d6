/* A hash table from strings to pointers. It owns neither: a key usually lives inside its value. Zeroed is empty. */
#pragma once

#include "base/error.h"

#include <stddef.h>

struct table {
    struct table_slot *slots;
    size_t capacity, count;
    size_t used; /* slots that hold an entry or once did */
};

void *table_get(const struct table *table, const char *key);

/* The key must not be there yet. */
bool table_add(struct table *table, const char *key, void *value, struct error *err);
void table_remove(struct table *table, const char *key);
void table_free(struct table *table);
void *table_next(const struct table *table, size_t *cursor);

/* Sets `value` to each entry in turn. The loop may remove entries, but not add any. */
#define table_foreach(value, table) for (size_t value##_cursor = 0; ((value) = table_next(table, &value##_cursor));)
