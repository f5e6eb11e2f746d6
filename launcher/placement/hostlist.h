/* Hosts as Slurm lists them, each perhaps with a number of ranks as mpirun has it: "cpu1:1,gpu[01-04,07]:8". */
#pragma once

#include "base/buffer.h"

#define HOST_NAME_SIZE 128

struct listed_host {
    char name[HOST_NAME_SIZE];
    int ranks; /* 0 if not given */
};

/* Zeroed is empty. */
struct hostlist {
    struct listed_host *hosts;
    int count;
    struct buffer memory;
};

/* Both add to the list. The ranks of a host that is there already are added to its own. */
bool hostlist_parse(struct hostlist *list, const char *text, struct error *err);
bool hostlist_add(struct hostlist *list, const char *name, int ranks, struct error *err);
void hostlist_free(struct hostlist *list);

/* NULL if it is not there. A name without a domain matches one with. */
struct listed_host *hostlist_find(const struct hostlist *list, const char *name);

/* Appends the names, with commas between them and a terminator that is not counted. */
bool hostlist_format(const struct hostlist *list, bool with_ranks, struct buffer *out, struct error *err);
