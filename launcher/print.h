/* What tinkerd plan and tinkerd status print. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* As JSON, or as tables. */
void print_report(const json_t *report, bool as_json);

/* Such as "0-3,8", for a list of numbers or of strings. */
struct list_text {
    char text[160];
};
struct list_text list_text(const json_t *list);
