#include "launcher/options/options.h"

#include "base/log.h"
#include "base/text.h"
#include "launcher/options/configuration.h"
#include "launcher/options/table.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const struct usage {
    enum subcommand subcommand;
    size_t operands;
    const char *text;
} usages[] = {
    {SUBCOMMAND_SERVE, 0,
     "mpirun -n N tinkerd --model NAME_OR_DIR [options]   serve (also under srun, or without mpirun)\n"
     "       tinkerd launch -n N [options]                       serve, with automatic restarts and resizing\n"
     "       tinkerd plan --model NAME_OR_DIR [options]          show what fits, and where each rank would run\n"
     "       tinkerd status | scale REPLICAS | stop              inspect, resize or stop a running server\n"
     "       tinkerd chat [CHECKPOINT]                           talk to a checkpoint or a base model\n"
     "       tinkerd key add NAME | list | revoke NAME           manage the users' API keys\n"
     "       tinkerd check | recover                             verify a state directory, or rescue a damaged one\n"
     "       tinkerd selftest                                    check the kernels on this hardware\n"
     "       tinkerd gateway                                     give clients one address as the job moves\n\n"
     "Serves the Tinker API. Rank 0, the head, answers clients. The other ranks, the workers, compute."},
    {SUBCOMMAND_LAUNCH, 0,
     "tinkerd launch [-n N | --all-gpus] --model NAME_OR_DIR [options] [-- mpirun arguments]\n\n"
     "Runs the server under mpirun, and restarts it after a failure or to resize it. Ctrl-C stops it gracefully."},
    {SUBCOMMAND_PLAN, 0,
     "tinkerd plan --model NAME_OR_DIR --gpu-memory 80G [options]\n"
     "       tinkerd plan -n N [options]\n\n"
     "Prints where each rank would run and, with --model, where its memory goes. Starts nothing, and needs no GPU.\n"
     "For GPUs and without -n, it plans the smallest replica that fits.\n"
     "Exits with 2 if the model does not fit."},
    {SUBCOMMAND_STOP, 0,
     "tinkerd stop [options]\n\nAsks the server to save the state of its runs and exit, and waits until it has."},
    {SUBCOMMAND_STATUS, 0,
     "tinkerd status [options]\n\nPrints the server's ranks, replicas, queues, throughput and runs."},
    {SUBCOMMAND_SCALE, 1,
     "tinkerd scale REPLICAS [options]\n\n"
     "Sets the number of replicas (copies of the model). Under tinkerd launch, the job restarts at that size.\n"
     "Otherwise the job keeps its ranks, and parks (unloads) or wakes the replicas that it has."},
    {SUBCOMMAND_CHAT, 1,
     "tinkerd chat [CHECKPOINT] [options]\n\n"
     "Talks to a sampler checkpoint (tinker://...) or a base model, by default the server's first base model.\n"
     "Finds the server by --state-dir if that is given, or else by TINKER_BASE_URL and TINKER_API_KEY if they are "
     "set.\n"
     "/new starts again, and /quit or Ctrl-D leaves. Ctrl-C stops a reply.\n"
     "With piped input, each line is a message, and only the answers go to standard output."},
    {SUBCOMMAND_KEY, 2,
     "tinkerd key add NAME | list | revoke NAME [options]\n\n"
     "Manages the users' API keys, with or without a running server.\n"
     "A new key is printed once, and only its hash is stored."},
    {SUBCOMMAND_CHECK, 0,
     "tinkerd check [options]\n\n"
     "Verifies the database, the journals and every adapter file of a stopped server. Changes nothing.\n"
     "Exits with 2 if anything is damaged."},
    {SUBCOMMAND_RECOVER, 0,
     "tinkerd recover [options]\n\n"
     "Rebuilds the list of checkpoints from their files, after the database was lost, damaged or put back from a "
     "backup.\n"
     "Runs whose journals cannot be trusted are held back, and their snapshots become checkpoints. Deletes no file."},
    {SUBCOMMAND_SELFTEST, 1,
     "tinkerd selftest [CHECK] [options]\n\n"
     "Checks each operation of the device against the portable CPU kernels, or runs only the check named CHECK.\n"
     "Under mpirun, also checks the collective operations."},
    {SUBCOMMAND_GATEWAY, 0,
     "tinkerd gateway [options]\n\nForwards clients to the server, wherever it runs, and keeps them waiting while it "
     "is down."},
};

static const struct usage *usage_of(enum subcommand subcommand)
{
    const struct usage *usage = usages;
    while (usage->subcommand != subcommand)
        usage++;
    return usage;
}

/* Returns the option that `arg` names. If there is none, returns NULL, and `err` suggests a similar option. */
static const struct option_row *find_row(enum subcommand subcommand, const char *arg, struct error *err)
{
    char name[64];
    text_format(name, sizeof name, "%.*s", (int)strcspn(arg, "="), arg);
    const char *nearest = "--help";
    for (const struct option_row *row = option_rows; row->name; row++) {
        if (row->subcommands & subcommand &&
            (text_equal(row->name, name) || (text_equal(arg, "-h") && text_equal(row->name, "--help"))))
            return row;
        if (row->subcommands & subcommand && row->help && text_distance(name, row->name) < text_distance(name, nearest))
            nearest = row->name;
    }
    error_set(err, ERROR_USER, "%.100s is not an option here: %s %s", arg,
              text_distance(name, nearest) <= 3 ? "the nearest is" : "see",
              text_distance(name, nearest) <= 3 ? nearest : "--help");
    return NULL;
}

static bool parse_args(enum subcommand subcommand, char **args, struct options *out, bool *given,
                       struct forwarded_args *forwarded, struct error *err)
{
    size_t forwarded_count = 0, operands = 0;
    while (*args && !(forwarded && text_equal(*args, "--"))) {
        char **first = args++;
        if (**first != '-' && operands < usage_of(subcommand)->operands) {
            out->operands[operands++] = *first;
            continue;
        }
        const struct option_row *row = find_row(subcommand, *first, err);
        if (!row)
            return false;
        const char *value = strchr(*first, '=') ? strchr(*first, '=') + 1 : row->placeholder ? *args++ : "";
        if (!value)
            return fail(err, ERROR_USER, "%s needs a value: %s", row->name, row->placeholder);
        if (!row->parse(row, value, (char *)out + row->offset, err))
            return fail_within(err, "%s %.100s", row->name, value);
        given[row - option_rows] = true;
        out->has_state_directory |= row->offset == offsetof(struct options, state_directory);
        while (forwarded && row->subcommands & SUBCOMMAND_SERVE && first < args)
            forwarded->server_args[forwarded_count++] = *first++;
    }
    if (forwarded) {
        forwarded->server_args[forwarded_count] = NULL;
        forwarded->mpirun_args = *args ? args + 1 : args;
    }
    return true;
}

static bool check_group(enum subcommand subcommand, const struct options *options, const struct group_settings *group,
                        struct error *err)
{
    if (subcommand & (SUBCOMMAND_SERVE | SUBCOMMAND_LAUNCH) && !group->model[0])
        return options->config[0] ? fail(err, ERROR_USER, "%s: group %s has no model: give it one, or give --model",
                                         options->config, group->name)
                                  : fail(err, ERROR_USER, "--model is missing: see tinkerd --help");
    if (group->pipeline_stages == 0 || group->ranks_per_replica % group->pipeline_stages == 0)
        return true;
    error_set(err, ERROR_USER,
              "--pipeline-stages is %d, which does not divide --ranks-per-replica (%d): a replica's stages all have "
              "the same number of ranks",
              group->pipeline_stages, group->ranks_per_replica);
    return options->config[0] && fail_within(err, "%s: group %s", options->config, group->name);
}

bool options_parse(enum subcommand subcommand, char **args, struct options *out, struct forwarded_args *forwarded,
                   struct error *err)
{
    memset(out, 0, sizeof *out);
    out->defaults = (struct group_settings){"default", .min_replicas = -1, .max_replicas = -1,
                                            .image_cache_memory = SIZE_NOT_GIVEN};
    out->chat = (struct chat_settings){.temperature = NAN, .seed = -1};
    for (const struct option_row *row = option_rows; row->name; row++)
        if (row->default_value && !row->parse(row, row->default_value, (char *)out + row->offset, err))
            return false;
    bool given[MAX_OPTION_ROWS] = {0};
    if (!parse_args(subcommand, args, out, given, forwarded, err))
        return false;
    if (out->help || out->version)
        return true;
    if (out->config[0] && !configuration_read(out, given, err))
        return false;
    log_set_level(out->log_level);
    if (out->group_count == 0)
        out->groups[out->group_count++] = out->defaults;
    for (struct group_settings *group = out->groups; group < out->groups + out->group_count; group++) {
        group->has_ranks_per_replica = group->ranks_per_replica > 0;
        group->ranks_per_replica = MAX(group->ranks_per_replica, 1);
        if (!check_group(subcommand, out, group, err))
            return false;
    }
    return true;
}

bool options_print_if_asked(enum subcommand subcommand, const struct options *options)
{
    if (options->version)
        puts(PACKAGE_STRING);
    if (!options->help)
        return options->version;
    printf("usage: %s\n\n", usage_of(subcommand)->text);
    for (const struct option_row *row = option_rows; row->name; row++) {
        if (!(row->subcommands & subcommand) || !row->help)
            continue;
        char left[64];
        text_format(left, sizeof left, "%s %s", row->name, row->placeholder ? row->placeholder : "");
        if (row->default_value)
            printf("  %-26s  %s (default: %s)\n", left, row->help, row->default_value);
        else
            printf("  %-26s  %s\n", left, row->help);
    }
    return true;
}

enum exit_status exit_status_report(const struct error *error)
{
    log_error("%s", error->message);
    return error->kind == ERROR_SERVER ? EXIT_FAILED : EXIT_USAGE;
}
