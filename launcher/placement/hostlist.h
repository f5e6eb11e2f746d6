/* Lists of hosts in Slurm's syntax, each with an optional rank count in mpirun's: "cpu1:1,gpu[01-04,07]:8". */
#pragma once

#include "base/buffer.h"

#define HOST_NAME_SIZE 128

struct listed_host {
    char name[HOST_NAME_SIZE];
    int ranks; /* 0 if not given */
};

/* A zeroed list is empty. */
struct hostlist {
    struct listed_host *hosts;
    int count;
    struct buffer memory; /* owns `hosts` */
};

/* hostlist_parse and hostlist_add append to the list. A host that is already listed gets the sum of the rank counts. */
bool hostlist_parse(struct hostlist *list, const char *text, struct error *err);
bool hostlist_add(struct hostlist *list, const char *name, int ranks, struct error *err);
void hostlist_free(struct hostlist *list);

/* Returns the host with this name, or NULL. A name without a domain matches the same name with a domain. */
struct listed_host *hostlist_find(const struct hostlist *list, const char *name);

/* Appends the names to `out`, separated by commas, and a NUL that out->size does not count. With `with_ranks`, each
 * is written as NAME:RANKS, and hosts without ranks are left out. */
bool hostlist_format(const struct hostlist *list, bool with_ranks, struct buffer *out, struct error *err);
