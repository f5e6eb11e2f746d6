/* Prints the reports of tinkerd plan and tinkerd status. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Prints the report to standard output, as JSON or as tables. */
void print_report(const json_t *report, bool as_json);

/* Formats a JSON array of integers or strings, with consecutive integers as ranges: "0-3,8". */
struct list_text {
    char text[160];
};
struct list_text list_text(const json_t *list);
