/* The steps that every rank of a serving job takes together. After each, all ranks agree whether to go on, and only the
 * head says why not: so a bad start ends promptly, with one message. */
#include <stdlib.h>

#include "base/thread.h"
#include "collectives/collective.h"
#include "engine/watchdog.h"
#include "launcher/notices.h"
#include "launcher/serve/rank.h"
#include "launcher/serve/sizing.h"
#include "launcher/serve/stop_signal.h"
#include "launcher/subcommands.h"
#include "launcher/supervise/scratch.h"
#include "model/files/config_file.h"

static bool is_head(const struct rank *rank)
{
    return communicator_rank(rank->world) == 0;
}

static bool read_options(struct rank *rank, char **words, struct error *err)
{
    if (!collective_agree(rank->world,
                          !is_head(rank) || options_parse(SUBCOMMAND_SERVE, words, &rank->options, NULL, err), err))
        return false;
    collective_broadcast(rank->world, &rank->options, sizeof rank->options);
    return true;
}

static bool take_places(struct rank *rank, struct error *err)
{
    int index = communicator_rank(rank->world) - rank->layout.first_worker;
    rank->workers = communicator_split(rank->world, index < 0 ? -1 : 0);
    rank->replica = communicator_split(rank->world, index < 0 ? -1 : index / rank->layout.ranks_per_replica);
    if (!placement_make(&rank->placement, rank->world, index >= 0, rank->options.threads, rank->options.host_memory,
                        err))
        return false;
    rank->placements = memory_new((size_t)communicator_size(rank->world), sizeof *rank->placements, err);
    if (!collective_agree(rank->world, rank->placements != NULL, err))
        return false;
    collective_gather(rank->world, &rank->placement.summary, sizeof rank->placement.summary, rank->placements);
    return true;
}

/* The config alone shows whether the model is known and will fit, before any weights are downloaded. */
static bool fetch_model(struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    if (!hub_locate(&rank->hub, options->model, HUB_CONFIG, &rank->location, err) ||
        !config_file_read(rank->location.directory, &rank->config, err))
        return false;
    for (int i = rank->layout.first_worker; i < communicator_size(rank->world); i++) {
        const struct placement_summary *placement = &rank->placements[i];
        if (!sizing_check(&rank->config,
                          &(struct host_load){placement->host, placement->host_memory, placement->host_workers},
                          options->ranks_per_replica, options->token_budget, err))
            return false;
    }
    return hub_locate(&rank->hub, options->model, HUB_EVERYTHING, &rank->location, err) &&
           config_file_read(rank->location.directory, &rank->config, err);
}

static bool share_model(struct rank *rank, struct error *err)
{
    if (!collective_agree(rank->world,
                          hub_from_environment(&rank->hub, err) && (!is_head(rank) || fetch_model(rank, err)), err))
        return false;
    collective_broadcast(rank->world, &rank->config, sizeof rank->config);
    collective_broadcast(rank->world, &rank->location, sizeof rank->location);
    return true;
}

/* A head without other ranks runs the same worker on a thread, and talks to it in the same messages. */
static bool play_role(struct rank *rank, struct error *err)
{
    struct thread worker = {0};
    bool ok = true;
    if (is_head(rank)) {
        ok = (!rank->workers || thread_start(&worker, "worker", worker_serve, rank, err)) && head_serve(rank, err);
        thread_join(&worker);
    } else {
        stop_signal_widen();
        worker_serve(rank);
    }
    return collective_agree(rank->world, ok, err);
}

static void note_failure(void *state_directory)
{
    notices_write_phase(state_directory, PHASE_FAILED);
}

static bool serve(struct rank *rank, struct error *err)
{
    struct options *options = &rank->options;
    if (!sizing_layout(communicator_size(rank->world), options->ranks_per_replica, &rank->layout, err) ||
        !collective_agree(rank->world, !is_head(rank) || head_claim(rank, err), err))
        return false;
    struct watchdog *watchdog =
        watchdog_start(rank->world, options->watchdog_timeout, note_failure, options->state_directory, err);
    bool ok = watchdog && take_places(rank, err) && share_model(rank, err) && play_role(rank, err);
    watchdog_stop(watchdog);
    return ok;
}

static void release(struct rank *rank, enum exit_status status)
{
    static const enum phase phases[] = {
        [EXIT_CLEAN] = PHASE_STOPPED, [EXIT_FAILED] = PHASE_FAILED, [EXIT_USAGE] = PHASE_REFUSED};
    if (rank->store)
        notices_write_phase(rank->options.state_directory, phases[status]);
    listener_close(&rank->listener);
    store_close(rank->store);
    placement_free(&rank->placement);
    free(rank->placements);
    communicator_destroy(rank->replica);
    communicator_destroy(rank->workers);
}

enum exit_status subcommand_serve(char **words)
{
    static struct rank rank = {.listener.socket = -1};
    struct error err;
    stop_signal_install();
    scratch_adopt();
    rank.world = world_join(&err);
    if (!rank.world)
        return exit_with(&err);

    enum exit_status status = EXIT_CLEAN;
    bool ok = read_options(&rank, words, &err);
    if (ok && !rank.options.help && !rank.options.version)
        ok = serve(&rank, &err);
    if (is_head(&rank) && ok)
        options_print_if_asked(SUBCOMMAND_SERVE, &rank.options);
    else if (is_head(&rank))
        status = exit_with(&err);
    release(&rank, status);
    /* The first rank to exit with a failure ends the others, so none may before the head has had its say. */
    collective_broadcast(rank.world, &status, sizeof status);
    world_leave(rank.world);
    return status;
}
