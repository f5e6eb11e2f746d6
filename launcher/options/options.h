/* The command line and the configuration file. */
#pragma once

#include "base/log.h"
#include "engine/head/engine.h"
#include "engine/resources/manager.h"

#include <limits.h>
#include <string.h>

enum exit_status { EXIT_CLEAN = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

enum subcommand {
    SUBCOMMAND_SERVE = 1 << 0,
    SUBCOMMAND_LAUNCH = 1 << 1,
    SUBCOMMAND_PLAN = 1 << 2,
    SUBCOMMAND_STOP = 1 << 3,
    SUBCOMMAND_STATUS = 1 << 4,
    SUBCOMMAND_SCALE = 1 << 5,
    SUBCOMMAND_GATEWAY = 1 << 6,
    SUBCOMMAND_KEY = 1 << 7,
    SUBCOMMAND_SELFTEST = 1 << 8,
};

#define MAX_GROUPS 16
#define MAX_HOST_RULES 64
#define HOST_LIST_SIZE 4096

struct group_settings {
    char name[GROUP_NAME_SIZE], model[MODEL_NAME_SIZE];
    struct aliases {
        char names[MAX_MODEL_NAMES - 1][MODEL_NAME_SIZE];
        int count;
    } aliases;
    char device[16];
    int ranks_per_replica, threads;
    int min_replicas, max_replicas; /* replicas; -1 if not given */
    double idle_timeout, release_timeout;
    enum strategy strategy;
    bool has_bundle;
    struct bundle bundle;
};

/* Plain data: the head parses it once and broadcasts it. A size, count or time of 0 is to be worked out. */
struct options {
    bool help, version, json; /* these three are no keys of the configuration file */
    bool requeue, quick, no_graphs, random_weights;
    enum log_level log_level;
    char config[PATH_MAX], state_directory[PATH_MAX], cache_directory[PATH_MAX];
    char host[256], kernels[16];
    char tls_certificate[PATH_MAX], tls_key[PATH_MAX];
    int port, token_budget, unnamed_samplers;
    size_t host_memory, activation_memory, kv_cache_memory, adapter_memory, queue_limit;
    double snapshot_interval, session_timeout, session_lifetime, watchdog_timeout;

    struct group_settings defaults, groups[MAX_GROUPS];
    int group_count;

    struct bundle resources; /* of every host */
    struct host_rule {
        char hosts[256];
        struct bundle resources;
    } host_rules[MAX_HOST_RULES];
    int host_rule_count;

    /* From tinkerd launch to the job: "auto", or REPLICAS/CEILING for each group, with commas between them. */
    char sizes[16 * MAX_GROUPS];

    /* For the other subcommands. */
    int ranks, max_restarts;
    double max_restart_pause, host_timeout;
    char mpirun[PATH_MAX], topology[PATH_MAX], hosts[HOST_LIST_SIZE], group[GROUP_NAME_SIZE];
    const char *operands[2];
};

/* Where the words of a launch command line go. Both lists end with NULL and point into the command line. */
struct forwarded_args {
    char **server_args; /* the caller gives room for all the words */
    char **mpirun_args; /* those after "--" */
};

/* `args` follow the subcommand's name, and end with NULL. `forwarded` is for launch. */
bool options_parse(enum subcommand subcommand, char **args, struct options *out, struct forwarded_args *forwarded,
                   struct error *err);

/* A GPU needs a larger micro-batch than a CPU to be kept busy. */
#define CPU_TOKEN_BUDGET 512
#define GPU_TOKEN_BUDGET 8192

static inline int options_token_budget(const struct options *options, bool on_gpus)
{
    return options->token_budget ? options->token_budget : on_gpus ? GPU_TOKEN_BUDGET : CPU_TOKEN_BUDGET;
}

/* NULL for the best. */
static inline const char *options_kernels(const struct options *options)
{
    return strcmp(options->kernels, "auto") == 0 ? NULL : options->kernels;
}

/* Prints the help or the version if one was asked for, and returns whether it did. */
bool options_print_if_asked(enum subcommand subcommand, const struct options *options);

/* Logs the error, and returns the exit status that goes with it. */
enum exit_status exit_status_report(const struct error *error);
