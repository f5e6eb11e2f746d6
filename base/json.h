/* Small additions to the jansson JSON library. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* Returns a borrowed reference to an object's member, or NULL if the member is absent or JSON null. */
static inline json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* Appends `item` to the array *list, and takes ownership of it. If memory has run out, in this call or in making either
 * argument, it frees the array and sets *list to NULL, so the caller needs to check only once. */
void json_list_add(json_t **list, json_t *item);
/* Returns a Unix time as an ISO 8601 string in UTC, or JSON null for 0. */
json_t *json_time(int64_t seconds);
