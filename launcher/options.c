#include "launcher/options.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/log.h"
#include "base/text.h"

#define SERVING (SUBCOMMAND_SERVE | SUBCOMMAND_LAUNCH)
#define EVERYWHERE (SERVING | SUBCOMMAND_STOP)
#define FIELD(name) offsetof(struct options, name), sizeof(((struct options *)NULL)->name)

struct option_row {
    const char *name, *placeholder; /* no placeholder: it takes no value */
    unsigned subcommands;
    bool (*parse)(const struct option_row *row, const char *value, void *field, struct error *err);
    size_t offset, size;
    const char *fallback, *help;
    int least, most;
};

static bool parse_switch(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row, (void)value, (void)err;
    *(bool *)field = true;
    return true;
}

static bool parse_text(const struct option_row *row, const char *value, void *field, struct error *err)
{
    return (value[0] && text_copy(field, row->size, value)) ||
           fail(err, ERROR_USER, "it must have 1 to %zu characters", row->size - 1);
}

static bool parse_alias(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    struct aliases *aliases = field;
    if (aliases->count == COUNT_OF(aliases->names))
        return fail(err, ERROR_USER, "it may be given %zu times at most", COUNT_OF(aliases->names));
    return parse_text(&(struct option_row){.size = MODEL_NAME_SIZE}, value, aliases->names[aliases->count++], err);
}

static bool parse_count(const struct option_row *row, const char *value, void *field, struct error *err)
{
    char *end;
    long count = strtol(value, &end, 10);
    *(int *)field = (int)count;
    return (end != value && !*end && count >= row->least && count <= row->most) ||
           fail(err, ERROR_USER, "it must be a whole number from %d to %d", row->least, row->most);
}

/* K, M, G and T are powers of 1024, with or without "B" or "iB", as they are to Slurm. */
static bool parse_size(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    static const char units[] = "kmgt";
    char *end;
    double size = strtod(value, &end);
    const char *unit = *end ? strchr(units, *end | 0x20) : NULL;
    if (unit)
        size *= pow(1024, (double)(unit - units + 1));
    end += unit != NULL;
    if (!(size >= 1 && size < 0x1p60) || (*end && strcasecmp(end, "b") != 0 && strcasecmp(end, "ib") != 0))
        return fail(err, ERROR_USER, "it must be a size such as 512M or 64GiB");
    *(size_t *)field = (size_t)size;
    return true;
}

static bool parse_duration(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    char *end;
    double number = strtod(value, &end);
    double unit = text_equal(end, "h") ? 3600 : text_equal(end, "m") ? 60 : !*end || text_equal(end, "s") ? 1 : 0;
    *(double *)field = number * unit;
    return (number * unit >= 0.001 && number * unit < 1e9) ||
           fail(err, ERROR_USER, "it must be a time such as 30s, 5m or 2h");
}

static const struct option_row rows[] = {
    {"-n", "N", SUBCOMMAND_LAUNCH, parse_count, FIELD(ranks), NULL, "ranks to start: the head and N - 1 workers", 1,
     1 << 20},
    {"--max-restarts", "N", SUBCOMMAND_LAUNCH, parse_count, FIELD(max_restarts), "10",
     "restarts in a row before giving up", 0, INT_MAX},
    {"--max-restart-pause", "TIME", SUBCOMMAND_LAUNCH, parse_duration, FIELD(max_restart_pause), "30s",
     "before a restart; the pause doubles up to this"},
    {"--mpirun", "PROGRAM", SUBCOMMAND_LAUNCH, parse_text, FIELD(mpirun), "mpirun",
     "the mpirun of the MPI that tinkerd was built with"},
    {"--model", "NAME_OR_DIR", SERVING, parse_text, FIELD(model), NULL, "a Hugging Face model, by name or as a folder"},
    {"--served-name", "NAME", SERVING, parse_alias, FIELD(aliases), NULL,
     "another name for the model; may be repeated"},
    {"--state-dir", "DIR", EVERYWHERE, parse_text, FIELD(state_directory), "./tinkerd-state",
     "the journal, checkpoints and key"},
    {"--host", "ADDRESS", SERVING, parse_text, FIELD(host), "127.0.0.1", "where to listen"},
    {"--port", "PORT", SERVING, parse_count, FIELD(port), "8000", "0 picks a free one and keeps it", 0, 65535},
    {"--ranks-per-replica", "K", SERVING, parse_count, FIELD(ranks_per_replica), "1",
     "workers that share one copy of the model", 1, 1 << 20},
    {"--device", "auto|cpu", SERVING, parse_text, FIELD(device), "auto", "what the workers compute on"},
    {"--kernels", "TARGET", SERVING, parse_text, FIELD(kernels), "auto", "auto, avx512, avx2 or portable"},
    {"--threads", "T", SERVING, parse_count, FIELD(threads), NULL, "per worker (default: one for each of its cores)", 1,
     4096},
    {"--token-budget", "N", SERVING, parse_count, FIELD(token_budget), "512", "tokens in a micro-batch of a new run", 1,
     1 << 20},
    {"--host-memory", "SIZE", SERVING, parse_size, FIELD(host_memory), NULL,
     "what the job may use on each host (default: all)"},
    {"--activation-memory", "SIZE", SERVING, parse_size, FIELD(activation_memory), NULL,
     "per worker; layers beyond it are recomputed"},
    {"--kv-cache-memory", "SIZE", SERVING, parse_size, FIELD(kv_cache_memory), NULL, "per worker, for sampling"},
    {"--cache-dir", "DIR", SERVING, parse_text, FIELD(cache_directory), NULL,
     "packed weights (default: ~/.cache/tinkerd/weights)"},
    {"--snapshot-interval", "TIME", SERVING, parse_duration, FIELD(snapshot_interval), "60s",
     "of a run's work between snapshots"},
    {"--session-timeout", "TIME", SERVING, parse_duration, FIELD(session_timeout), "5m",
     "of silence before a run leaves memory"},
    {"--watchdog-timeout", "TIME", SERVING, parse_duration, FIELD(watchdog_timeout), "60s",
     "of a rank's silence before the job ends"},
    {"--help", NULL, EVERYWHERE, parse_switch, FIELD(help), NULL, "show this text"},
    {"--version", NULL, EVERYWHERE, parse_switch, FIELD(version), NULL, "show the version"},
};

static const struct option_row *find_row(enum subcommand subcommand, const char *word)
{
    size_t length = strcspn(word, "=");
    for (const struct option_row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (row->subcommands & subcommand && strlen(row->name) == length && strncmp(row->name, word, length) == 0)
            return row;
    return NULL;
}

static bool check_whole(enum subcommand subcommand, const struct options *options, struct error *err)
{
    if (options->help || options->version || !(subcommand & SERVING))
        return true;
    if (!options->model[0])
        return fail(err, ERROR_USER, "--model is missing: see tinkerd --help");
    if (subcommand == SUBCOMMAND_LAUNCH && options->ranks == 0)
        return fail(err, ERROR_USER, "-n is missing: see tinkerd launch --help");
    return text_equal(options->device, "auto") || text_equal(options->device, "cpu") ||
           fail(err, ERROR_USER, "--device %s: this tinkerd computes only on the cpu", options->device);
}

bool options_parse(enum subcommand subcommand, char **words, struct options *out, struct passed_words *passed,
                   struct error *err)
{
    *out = (struct options){0};
    for (const struct option_row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (row->fallback && !row->parse(row, row->fallback, (char *)out + row->offset, err))
            return false;

    size_t passed_count = 0;
    while (*words && !(passed && text_equal(*words, "--"))) {
        char **first = words++;
        const struct option_row *row = find_row(subcommand, text_equal(*first, "-h") ? "--help" : *first);
        if (!row)
            return fail(err, ERROR_USER, "%s is not an option here: see --help", *first);
        const char *value = strchr(*first, '=') ? strchr(*first, '=') + 1 : row->placeholder ? *words++ : "";
        if (!value)
            return fail(err, ERROR_USER, "%s needs a value: %s", row->name, row->placeholder);
        if (!row->parse(row, value, (char *)out + row->offset, err))
            return fail_within(err, "%s %.100s", row->name, value);
        while (passed && row->subcommands & SUBCOMMAND_SERVE && first < words)
            passed->to_server[passed_count++] = *first++;
    }
    if (passed) {
        passed->to_server[passed_count] = NULL;
        passed->to_mpirun = *words ? words + 1 : words;
    }
    return check_whole(subcommand, out, err);
}

bool options_print_if_asked(enum subcommand subcommand, const struct options *options)
{
    static const char *const usages[] = {
        [SUBCOMMAND_SERVE] =
            "usage: mpirun -n N tinkerd --model NAME_OR_DIR [options]    serve (also under srun, or alone)\n"
            "       tinkerd launch -n N [options]                        the same, restarted after a failure\n"
            "       tinkerd stop [--state-dir DIR]                       stop a server gracefully\n\n"
            "Serves the Tinker API. Rank 0 answers clients, and the other ranks compute.\n",
        [SUBCOMMAND_LAUNCH] =
            "usage: tinkerd launch -n N --model NAME_OR_DIR [options] [-- mpirun arguments]\n\n"
            "Runs the server under mpirun, and starts it again after a failure. Ctrl-C stops it gracefully.\n",
        [SUBCOMMAND_STOP] = "usage: tinkerd stop [--state-dir DIR]\n\nAsks the server to snapshot its runs and exit, "
                            "and waits until it has.\n",
    };
    if (options->version)
        puts(PACKAGE_STRING);
    if (!options->help)
        return options->version;
    puts(usages[subcommand]);
    for (const struct option_row *row = rows; row < rows + COUNT_OF(rows); row++) {
        char left[64];
        text_format(left, sizeof left, "%s %s", row->name, row->placeholder ? row->placeholder : "");
        if (row->subcommands & subcommand && row->fallback)
            printf("  %-26s %s (default: %s)\n", left, row->help, row->fallback);
        else if (row->subcommands & subcommand)
            printf("  %-26s %s\n", left, row->help);
    }
    return true;
}

enum exit_status exit_with(const struct error *error)
{
    log_error("%s", error->message);
    return error->kind == ERROR_SERVER ? EXIT_FAILED : EXIT_USAGE;
}
