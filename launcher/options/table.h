/* The table of options: each one's name, the subcommands that take it, its parser and its help. */
#pragma once

#include "launcher/options/options.h"

struct option_row {
    const char *name, *placeholder; /* placeholder is NULL if the option takes no value */
    unsigned subcommands;           /* bits of enum subcommand */
    bool (*parse)(const struct option_row *row, const char *value, void *field, struct error *err);
    size_t offset, size;              /* of the option's field in struct options */
    const char *default_value, *help; /* help is NULL for an internal option */
    int min, max;                     /* the range of a count */
};

#define MAX_OPTION_ROWS 96
extern const struct option_row option_rows[]; /* ends with a row whose name is NULL */

/* Returns whether each group may have its own value of the option. The row's offset is then within `defaults`. */
bool option_is_per_group(const struct option_row *row);

/* These parsers also serve for values outside the table, such as operands and the fields of a bundle. */
bool option_parse_count(const char *value, int min, int max, int *out, struct error *err);
bool option_parse_size(const char *value, size_t *out, struct error *err);
