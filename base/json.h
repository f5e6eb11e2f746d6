/* What jansson lacks. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* A member, or NULL if it is absent or null. */
static inline json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* Takes ownership of `item`. If memory has run out, now or earlier, the list becomes NULL. */
void json_list_add(json_t **list, json_t *item);
/* ISO 8601, or null for 0. */
json_t *json_time(int64_t seconds);
