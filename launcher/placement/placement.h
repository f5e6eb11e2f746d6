/* The manager that puts bundles on hosts, cores and GPUs.
 *
 * Within a host, the bundles of a request are kept to as few PCI switches, NUMA nodes and sockets as will hold them,
 * and a bundle's cores are those nearest to its GPU. */
#pragma once

#include "base/memory.h"
#include "engine/resources/manager.h"
#include "launcher/placement/units.h"

/* A host's ranks are a resource like any other: a bundle that has to run somewhere takes one. */
#define RANKS_RESOURCE "ranks"

/* A grant is one of these for each bundle. */
struct site {
    int host;
    struct portion cpus, gpus;
};

/* What is free on a host. */
struct stock {
    struct bundle amounts;
    struct units cpus, gpus;
    int used_by_request;
};

struct placement {
    struct manager manager;
    const struct host *hosts;
    int host_count;
    bool counts_siblings; /* a cpu is a hardware thread, and otherwise a whole core */
    struct stock *now, *idle;
    struct arena arena;
};

/* The hosts must outlive it. Free it whether or not this succeeds, after its claims. */
bool placement_init(struct placement *placement, const struct host *hosts, int count, bool counts_siblings,
                    struct error *err);
void placement_free(struct placement *placement);

/* Says why a request cannot be granted beside those that have been. */
void placement_explain(const struct placement *placement, const struct resource_request *request, struct error *err);

/* The OS indexes of a site's processors. */
void placement_processors(const struct placement *placement, const struct site *site, struct mask *out);

/* Divides the cores that nobody has among the sites of one host that have none. Returns false if there are too few, so
 * that they have to share. Nothing more can be placed afterwards. */
bool placement_deal_rest(struct placement *placement, struct site *const *sites, int count);
