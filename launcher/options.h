/* The command line. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "engine/head/engine.h"

enum exit_status { EXIT_CLEAN = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

enum subcommand { SUBCOMMAND_SERVE = 1, SUBCOMMAND_LAUNCH = 2, SUBCOMMAND_STOP = 4 };

/* Plain data: the head parses it once and broadcasts it. A size or count of 0 is to be worked out. */
struct options {
    bool help, version;
    char model[MODEL_NAME_SIZE];
    struct aliases {
        char names[MAX_MODEL_NAMES - 1][MODEL_NAME_SIZE];
        int count;
    } aliases;
    char state_directory[PATH_MAX], cache_directory[PATH_MAX];
    char host[256], device[16], kernels[16];
    int port, ranks_per_replica, threads, token_budget;
    size_t host_memory, activation_memory, kv_cache_memory;
    double snapshot_interval, session_timeout, watchdog_timeout;

    /* For launch. */
    int ranks, max_restarts;
    double max_restart_pause;
    char mpirun[PATH_MAX];
};

/* Where the words of a launch command line go. Both lists end with NULL and point into the command line. */
struct passed_words {
    char **to_server; /* the caller gives room for all the words */
    char **to_mpirun; /* those after "--" */
};

/* `words` follow the subcommand's name, and end with NULL. `passed` is for launch. */
bool options_parse(enum subcommand subcommand, char **words, struct options *out, struct passed_words *passed,
                   struct error *err);

/* Prints the help or the version if one was asked for, and returns whether it did. */
bool options_print_if_asked(enum subcommand subcommand, const struct options *options);

/* Logs the error, and returns the exit status that goes with it. */
enum exit_status exit_with(const struct error *error);
