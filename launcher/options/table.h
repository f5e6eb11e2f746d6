/* Every option: its name, where it applies, and how its value is read. */
#pragma once

#include "launcher/options/options.h"

struct option_row {
    const char *name, *placeholder; /* no placeholder: it takes no value */
    unsigned subcommands;
    bool (*parse)(const struct option_row *row, const char *value, void *field, struct error *err);
    size_t offset, size;              /* in struct options */
    const char *default_value, *help; /* no help: it is not for people */
    int min, max;
};

#define MAX_OPTION_ROWS 96
extern const struct option_row option_rows[]; /* ends with one that has no name */

/* Whether each group may have its own value. Its offset is then within `defaults`. */
bool option_is_per_group(const struct option_row *row);

/* For values that are not options. */
bool option_parse_count(const char *value, int min, int max, int *out, struct error *err);
bool option_parse_size(const char *value, size_t *out, struct error *err);
