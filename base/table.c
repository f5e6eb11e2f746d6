#include "base/table.h"

#include "base/memory.h"
#include "base/random.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The table uses open addressing with linear probing. A removed entry leaves a tombstone, a slot with a key but no
 * value, so that searches continue past it. */
struct table_slot {
    const char *key;
    void *value;
};

/* Returns the slot that holds `key`, or else the unused slot at which the search ends. */
static struct table_slot *find(const struct table *table, const char *key)
{
    uint64_t hash = 0;
    for (const char *c = key; *c; c++)
        hash = random_at(hash, (unsigned char)*c);
    for (;; hash++) {
        struct table_slot *slot = &table->slots[hash % table->capacity];
        if (!slot->key || (slot->value && strcmp(slot->key, key) == 0))
            return slot;
    }
}

void *table_get(const struct table *table, const char *key)
{
    return table->count > 0 ? find(table, key)->value : NULL;
}

static bool rebuild(struct table *table, struct error *err)
{
    struct table fresh = {.capacity = 4 * table->count + 16, .count = table->count, .used = table->count};
    fresh.slots = memory_new(fresh.capacity, sizeof *fresh.slots, err);
    if (!fresh.slots)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].value)
            *find(&fresh, table->slots[i].key) = table->slots[i];
    free(table->slots);
    *table = fresh;
    return true;
}

bool table_add(struct table *table, const char *key, void *value, struct error *err)
{
    if (table->used >= table->capacity / 2 && !rebuild(table, err))
        return false;
    *find(table, key) = (struct table_slot){key, value};
    table->count++;
    table->used++;
    return true;
}

void table_remove(struct table *table, const char *key)
{
    if (table_get(table, key)) {
        *find(table, key) = (struct table_slot){.key = ""};
        table->count--;
    }
}

void table_free(struct table *table)
{
    free(table->slots);
    *table = (struct table){0};
}

void *table_next(const struct table *table, size_t *cursor)
{
    void *value = NULL;
    while (!value && *cursor < table->capacity)
        value = table->slots[(*cursor)++].value;
    return value;
}
