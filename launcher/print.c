#include "launcher/print.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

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

static json_int_t integer_of(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static bool has_stages(const json_t *replicas)
{
    for (size_t i = 0; i < json_array_size(replicas); i++)
        if (integer_of(json_array_get(replicas, i), "stages") > 1)
            return true;
    return false;
}

/* Prints one of an object's sizes, unless it is 0. */
static void print_size(const json_t *object, const char *key, const char *label, const char *note)
{
    if (integer_of(object, key) > 0)
        printf("  %-16s %9s%s%s\n", label, text_size((double)integer_of(object, key)).text, note[0] ? "   " : "", note);
}

static void print_images(const json_t *images)
{
    if (json_object_get(images, "refusal"))
        printf("\nIt takes no images: %s\n", json_string_value(json_object_get(images, "refusal")));
    else if (images)
        printf("\nThis includes the vision model: %s of weights, and %s of workspace for an image of %lld tokens\n",
               text_size((double)integer_of(images, "weights")).text,
               text_size((double)integer_of(images, "workspace")).text, integer_of(images, "tokens"));
}

/* Prints an entry of the list that placement/memory_report.h describes. */
static void print_memory(const json_t *memory)
{
    static const struct {
        const char *key, *label, *note;
    } parts[] = {
        {"weights", "weights", ""},
        {"libraries", "libraries", "CUDA, cuBLAS and NCCL"},
        {"run", "run", "an adapter with its gradient and optimizer state"},
        {"saved_inputs", "saved inputs", "of layers, for the backward pass"},
        {"keys_and_values", "keys and values", "of a datum that is longer than the token budget"},
        {"workspace", "workspace", "one layer's activations, and logits"},
    };
    printf("%s, in replicas of %lld %s(s) and %lld stage(s), at LoRA rank %lld and %lld tokens\n\n",
           cell_text(memory, "model").text, integer_of(memory, "ranks_per_replica"),
           text_equal(cell_text(memory, "device").text, "cuda") ? "GPU" : "CPU worker",
           integer_of(memory, "pipeline_stages"), integer_of(memory, "lora_rank"),
           integer_of(memory, "sequence_length"));
    puts("Each worker needs, to train:");
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        print_size(json_object_get(memory, "parts"), parts[i].key, parts[i].label, parts[i].note);
    char note[64];
    bool fits = json_is_true(json_object_get(memory, "fits"));
    text_format(note, sizeof note, "of %s: it %s", text_size((double)integer_of(memory, "available")).text,
                fits ? "fits" : "does not fit");
    print_size(memory, "needed", "in all", note);
    if (fits) {
        puts("Beside that, to sample:");
        print_size(memory, "sampler", "sampler", "a copy of the adapter's weights");
        text_format(note, sizeof note, "%lld tokens", integer_of(memory, "kv_cache_tokens"));
        print_size(memory, "kv_cache", "KV cache", note);
        puts("In its host's memory:");
        print_size(json_object_get(memory, "host"), "offloaded", "offloaded", "of the run and the sampler");
        print_size(json_object_get(memory, "host"), "snapshot", "snapshot", "while a run is saved or restored");
        print_size(json_object_get(memory, "images"), "cache", "image cache", "the encodings of recent images");
    }
    print_images(json_object_get(memory, "images"));
    const json_t *smallest = json_member(memory, "smallest_layout");
    if (smallest)
        printf("\nThe smallest layout that fits: --ranks-per-replica %lld --pipeline-stages %lld\n",
               integer_of(smallest, "ranks_per_replica"), integer_of(smallest, "pipeline_stages"));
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
    const json_t *memory = json_object_get(report, "memory");
    for (size_t i = 0; i < json_array_size(memory); i++) {
        if (i > 0 || json_object_get(report, "ranks"))
            putchar('\n');
        print_memory(json_array_get(memory, i));
    }
    const json_t *warnings = json_object_get(report, "warnings");
    for (size_t i = 0; i < json_array_size(warnings); i++)
        printf("\nwarning: %s\n", json_string_value(json_array_get(warnings, i)));
}
