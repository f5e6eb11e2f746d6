/* A hash table from strings to pointers. It owns neither the keys nor the values; a key usually lives inside its value.
 * A zeroed table is empty. The caller does any locking. */
#pragma once

#include "base/error.h"

#include <stddef.h>

struct table {
    struct table_slot *slots;
    size_t capacity, count;
    size_t used; /* slots that hold an entry or a tombstone */
};

/* Returns the key's value, or NULL if the key is absent. */
void *table_get(const struct table *table, const char *key);

/* Adds a key that is not in the table yet. `value` must not be NULL. Fails only for lack of memory. */
bool table_add(struct table *table, const char *key, void *value, struct error *err);
void table_remove(struct table *table, const char *key);
void table_free(struct table *table);
/* Returns the next value, or NULL after the last. *cursor starts at 0. */
void *table_next(const struct table *table, size_t *cursor);

/* Loops over the values, in no particular order. The loop's body may remove entries, but must not add any. */
#define table_foreach(value, table) for (size_t value##_cursor = 0; ((value) = table_next(table, &value##_cursor));)
