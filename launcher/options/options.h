/* The options of every subcommand, as parsed from the command line and the configuration file. */
#pragma once

#include "base/log.h"
#include "engine/head/engine.h"
#include "engine/resources/manager.h"

#include <limits.h>
#include <string.h>

enum exit_status { EXIT_CLEAN = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

/* Each subcommand is one bit, so that an option can list the subcommands that take it. */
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
    SUBCOMMAND_CHECK = 1 << 9,
    SUBCOMMAND_RECOVER = 1 << 10,
    SUBCOMMAND_CHAT = 1 << 11,
};

#define MAX_JOB_RANKS (1 << 20)
#define MAX_GROUPS 16
#define MAX_HOST_RULES 64
#define MAX_CHAT_IMAGES 256 /* on the command line */
#define HOST_LIST_SIZE 4096
#define SIZE_NOT_GIVEN SIZE_MAX /* for an option that may be 0 */

struct group_settings {
    char name[GROUP_NAME_SIZE], model[MODEL_NAME_SIZE];
    char revision[128]; /* empty if not given */
    struct aliases {
        char names[MAX_MODEL_NAMES - 1][MODEL_NAME_SIZE];
        int count;
    } aliases;
    char device[16];
    int ranks_per_replica, threads;
    bool has_ranks_per_replica;     /* it was given */
    int pipeline_stages;            /* 0 if not given: see placement/pipeline_stages.h */
    int min_replicas, max_replicas; /* -1 if not given */
    double idle_timeout, release_timeout;
    bool text_only;
    size_t image_cache_memory; /* or SIZE_NOT_GIVEN */
    enum strategy strategy;
    bool has_bundle;
    struct bundle bundle; /* what each rank needs */
};

/* The strings point into the command line, and are NULL if not given. */
struct chat_settings {
    const char *system, *effort;
    struct image_paths {
        const char *paths[MAX_CHAT_IMAGES];
        int count;
    } images;
    double temperature; /* NaN if not given */
    int max_tokens;     /* 0 if not given */
    int seed;           /* -1 if not given */
    bool one_message;
};

/* The options hold no pointers that a server uses, so the head parses them once and broadcasts them. A size, count
 * or time of 0 was not given, and its default is computed later. */
struct options {
    bool help, version, json; /* these three are not keys of the configuration file */
    bool requeue, quick, no_graphs, random_weights;
    enum log_level log_level;
    char config[PATH_MAX], state_directory[PATH_MAX], cache_directory[PATH_MAX];
    char host[256], kernels[16];
    char tls_certificate[PATH_MAX], tls_key[PATH_MAX];
    int port, token_budget, unnamed_samplers;
    int lora_rank, sequence_length; /* of the training that must fit in memory */
    enum optimizer_id optimizer;    /* likewise */
    size_t host_memory, activation_memory, kv_cache_memory, adapter_memory, queue_limit, result_memory;
    double snapshot_interval, session_timeout, session_lifetime, watchdog_timeout, progress_timeout;
    size_t record_limit;
    double record_lifetime;

    struct group_settings defaults, groups[MAX_GROUPS];
    int group_count;

    struct bundle resources; /* the custom resources of every host */
    /* Each entry of `hosts` in the configuration file: a host list, and the custom resources of those hosts. */
    struct host_rule {
        char hosts[256];
        struct bundle resources;
    } host_rules[MAX_HOST_RULES];
    int host_rule_count;

    /* tinkerd launch passes this to the job as --sizes: "auto", or REPLICAS/CEILING for each group, separated by
     * commas. It is empty in a job that tinkerd launch did not start. */
    char sizes[16 * MAX_GROUPS];
    int kept_stages[MAX_GROUPS]; /* from tinkerd launch too: each group's pipeline stages in an earlier job, or 0 */

    /* The remaining fields are for subcommands other than the server. */
    int ranks, max_restarts, gpus_per_host;
    size_t gpu_memory;
    bool all_gpus;
    double max_restart_pause, host_timeout;
    char mpirun[PATH_MAX], topology[PATH_MAX], hosts[HOST_LIST_SIZE], group[GROUP_NAME_SIZE];
    bool has_state_directory; /* it was given on the command line */
    struct chat_settings chat;
    const char *operands[2]; /* the positional arguments, or NULL */
};

/* The arguments that tinkerd launch passes on. Both lists end with NULL and point into the command line. */
struct forwarded_args {
    char **server_args; /* the caller provides an array with room for every argument */
    char **mpirun_args; /* the arguments after "--" */
};

/* Parses the command line, and the configuration file if --config names one. `args` are the arguments after the
 * subcommand's name, and end with NULL. `forwarded` is NULL except for tinkerd launch. */
bool options_parse(enum subcommand subcommand, char **args, struct options *out, struct forwarded_args *forwarded,
                   struct error *err);

/* A GPU needs a larger micro-batch than a CPU to be kept busy. */
#define CPU_TOKEN_BUDGET 512
#define GPU_TOKEN_BUDGET 8192

static inline int options_token_budget(const struct options *options, bool on_gpus)
{
    return options->token_budget ? options->token_budget : on_gpus ? GPU_TOKEN_BUDGET : CPU_TOKEN_BUDGET;
}

/* Returns the CPU kernel target that --kernels names, or NULL for the best that the CPU supports. */
static inline const char *options_kernels(const struct options *options)
{
    return strcmp(options->kernels, "auto") == 0 ? NULL : options->kernels;
}

/* Prints the help or the version if one was asked for, and returns whether it did. */
bool options_print_if_asked(enum subcommand subcommand, const struct options *options);

/* Logs the error, and returns the exit status that goes with it. */
enum exit_status exit_status_report(const struct error *error);
