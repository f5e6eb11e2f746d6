#include "launcher/print.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

struct list_text list_text(const json_t *list)
{
    struct list_text out = {""};
    for (size_t first = 0, end; first < json_array_size(list); first = end) {
        const json_t *item = json_array_get(list, first);
        json_int_t low = json_integer_value(item), high = low;
        for (end = first + 1; json_is_integer(item) && json_integer_value(json_array_get(list, end)) == high + 1; end++)
            high++;
        text_append(out.text, sizeof out.text, "%s%s", first ? "," : "",
                    json_is_string(item) ? json_string_value(item) : "");
        if (json_is_integer(item))
            text_append(out.text, sizeof out.text, "%lld", low);
        if (high > low)
            text_append(out.text, sizeof out.text, "-%lld", high);
    }
    return out;
}

static struct list_text cell_text(const json_t *row, const char *key)
{
    const json_t *value = json_object_get(row, key);
    struct list_text out = list_text(value);
    if (json_is_string(value))
        text_copy(out.text, sizeof out.text, json_string_value(value));
    else if (json_is_number(value) && text_equal(key, "memory"))
        text_copy(out.text, sizeof out.text, text_size(json_number_value(value)).text);
    else if (json_is_number(value))
        text_format(out.text, sizeof out.text,
                    json_is_integer(value) || json_number_value(value) >= 1000 ? "%.0f" : "%.4g",
                    json_number_value(value));
    text_sanitize(out.text);
    return out;
}

#define MAX_COLUMNS 12

/* Prints an array of objects with a column for each key. A column that is empty in every row is left out. */
static void print_table(const json_t *rows, bool blank_line_before, const char *const *keys)
{
    int widths[MAX_COLUMNS] = {0}, last = 0;
    for (int column = 0; keys[column]; column++) {
        for (size_t row = 0; row < json_array_size(rows); row++)
            widths[column] = MAX(widths[column], (int)strlen(cell_text(json_array_get(rows, row), keys[column]).text));
        if (widths[column] > 0) {
            widths[column] = MAX(widths[column], (int)strlen(keys[column])) + 2;
            last = column;
        }
    }
    if (blank_line_before && json_array_size(rows) > 0)
        putchar('\n');
    for (size_t row = 0; json_array_size(rows) > 0 && row <= json_array_size(rows); row++) {
        for (int column = 0; column <= last; column++) {
            struct list_text cell = cell_text(json_array_get(rows, row - 1), keys[column]);
            if (widths[column] > 0)
                printf("%-*s", column == last ? 0 : widths[column],
                       row == 0       ? keys[column]
                       : cell.text[0] ? cell.text
                                      : "-");
        }
        putchar('\n');
    }
}

static bool has_stages(const json_t *replicas)
{
    for (size_t i = 0; i < json_array_size(replicas); i++)
        if (json_integer_value(json_object_get(json_array_get(replicas, i), "stages")) > 1)
            return true;
    return false;
}

void print_report(const json_t *report, bool as_json)
{
    if (as_json) {
        json_dumpf(report, stdout, JSON_COMPACT);
        putchar('\n');
        return;
    }
    bool staged = has_stages(json_object_get(report, "replicas"));
    print_table(json_object_get(report, "ranks"), false,
                (const char *[]){"rank", "role", "host", "pid", "replica", staged ? "stage" : "",
                                 staged ? "layers" : "", "cpus", "numa_nodes", "gpus", "memory", NULL});
    print_table(json_object_get(report, "replicas"), true,
                (const char *[]){"index", "group", "state", "ranks", "model", NULL});
    print_table(json_object_get(report, "tenants"), true,
                (const char *[]){"name", "queued_requests", "queued_samples", "trained_per_second",
                                 "sampled_per_second", "failed_requests", NULL});
    print_table(json_object_get(report, "runs"), true,
                (const char *[]){"id", "tenant", "state", "queued_requests", "step", "loss", "gradient_norm",
                                 "tokens_per_second", NULL});
    const json_t *warnings = json_object_get(report, "warnings");
    for (size_t i = 0; i < json_array_size(warnings); i++)
        printf("\nwarning: %s\n", json_string_value(json_array_get(warnings, i)));
}
