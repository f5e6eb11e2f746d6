/* The steps that every rank of a serving job takes together. After each step, all ranks agree on whether to
 * continue, and only the head logs a failure. A bad start therefore ends promptly, with one message. */
#include "base/thread.h"
#include "collectives/collective.h"
#include "engine/watchdog.h"
#include "launcher/group_model.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/serve/rank.h"
#include "launcher/serve/revisions.h"
#include "launcher/serve/stop_signal.h"
#include "launcher/slurm.h"
#include "launcher/status_files.h"
#include "launcher/subcommands.h"
#include "launcher/supervise/temp_dirs.h"
#include "model/files/config_file.h"

#include <stdlib.h>

static bool is_head(const struct rank *rank)
{
    return communicator_rank(rank->world) == 0;
}

static bool read_options(struct rank *rank, char **args, struct error *err)
{
    if (!collective_agree(rank->world,
                          !is_head(rank) || options_parse(SUBCOMMAND_SERVE, args, &rank->options, NULL, err), err))
        return false;
    collective_broadcast(rank->world, &rank->options, sizeof rank->options);
    log_set_level(rank->options.log_level);
    return true;
}

static bool describe_models(struct rank *rank, struct error *err)
{
    for (int i = 0; i < rank->options.group_count; i++)
        if (!group_model_describe(&rank->hub, &rank->options, i, false, &rank->locations[i], &rank->configs[i], err))
            return false;
    return true;
}

/* If only the text models fit on the hosts, they are served without images. The error is that of the last attempt. */
static bool fit_models(struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    int stages[MAX_GROUPS] = {0};
    for (int i = 0; i < options->group_count; i++)
        stages[i] = rank->placement.groups[i].layout.stages;
    if (pipeline_stages_fit(&rank->placement, options, rank->configs, err))
        return true;
    bool dropped = false;
    for (int i = 0; i < options->group_count; i++) {
        pipeline_stages_set(&rank->placement, i, stages[i], NULL);
        if (vision_is_served(&rank->configs[i].vision)) {
            group_model_drop_vision(&rank->configs[i]);
            dropped = true;
        }
    }
    return dropped && pipeline_stages_fit(&rank->placement, options, rank->configs, err);
}

/* A config is read again, since its end tokens may be in a file that comes with the weights. */
static bool fetch_models(struct rank *rank, struct error *err)
{
    for (int i = 0; i < rank->options.group_count; i++) {
        const struct group_settings *group = &rank->options.groups[i];
        struct vision_config vision = rank->configs[i].vision;
        if (!hub_locate(&rank->hub, group->model, group->revision, rank_needed_files(rank), &rank->locations[i], err) ||
            !config_file_read(rank->locations[i].directory, &rank->configs[i], err))
            return false;
        rank->configs[i].vision = vision;
    }
    return true;
}

/* Each model's small files are fetched first, to show that the model is supported and will fit before any weights are
 * downloaded. */
static bool make_plan(struct rank *rank, struct error *err)
{
    return rank_placement_compute(&rank->placement, &rank->options, err) && revisions_recall(rank, err) &&
           describe_models(rank, err) && fit_models(rank, err) && fetch_models(rank, err);
}

/* The head computes the placement and sends each rank its part. The ranks then join their groups and replicas. */
static bool place_ranks(struct rank *rank, struct error *err)
{
    if (!rank_discover_hosts(rank, err) ||
        !collective_agree(rank->world,
                          hub_from_environment(&rank->hub, err) && (!is_head(rank) || make_plan(rank, err)), err))
        return false;
    size_t groups = (size_t)rank->options.group_count;
    collective_broadcast(rank->world, rank->configs, groups * sizeof rank->configs[0]);
    collective_broadcast(rank->world, rank->locations, groups * sizeof rank->locations[0]);
    collective_scatter(rank->world, rank->placement.ranks, sizeof rank->placed, &rank->placed);
    const struct placed_rank *placed = &rank->placed;
    int size = placed->group < 0 ? 0 : rank->options.groups[placed->group].ranks_per_replica;
    rank->group = communicator_split(rank->world, placed->group, placed->replica * size + placed->replica_rank);
    if (rank->group)
        rank->replica = communicator_split(rank->group, placed->replica, placed->replica_rank);
    return true;
}

/* Runs the rank as the head or as a worker. In a job of one rank, the head also runs the worker on a thread, and
 * exchanges the usual messages with it. */
static bool run_role(struct rank *rank, struct error *err)
{
    struct thread worker = {0};
    bool ok = true;
    if (is_head(rank)) {
        ok = (!rank->group || thread_start(&worker, "worker", worker_serve, rank, err)) && head_serve(rank, err);
        thread_join(&worker);
    } else {
        stop_signal_catch_termination();
        worker_serve(rank);
    }
    return collective_agree(rank->world, ok, err);
}

static void record_failure(void *state_directory)
{
    status_files_write_phase(state_directory, PHASE_FAILED);
}

static bool serve(struct rank *rank, struct error *err)
{
    struct options *options = &rank->options;
    if (!collective_agree(rank->world, !is_head(rank) || head_open(rank, err), err))
        return false;
    struct watchdog_options watch = {options->watchdog_timeout, options->progress_timeout, record_failure,
                                     options->state_directory};
    struct watchdog *watchdog = watchdog_start(rank->world, &watch, err);
    bool ok = watchdog && place_ranks(rank, err) && run_role(rank, err);
    watchdog_stop(watchdog);
    return ok;
}

static void clean_up(struct rank *rank, enum exit_status status)
{
    static const enum phase phases[] = {
        [EXIT_CLEAN] = PHASE_STOPPED, [EXIT_FAILED] = PHASE_FAILED, [EXIT_USAGE] = PHASE_REFUSED};
    if (rank->store)
        status_files_write_phase(rank->options.state_directory,
                                 status == EXIT_CLEAN && rank->resizing ? PHASE_RESIZING : phases[status]);
    listener_close(&rank->listener);
    store_close(rank->store);
    if (rank->topology)
        hwloc_topology_destroy(rank->topology);
    rank_placement_free(&rank->placement);
    communicator_destroy(rank->pipeline);
    communicator_destroy(rank->stage);
    communicator_destroy(rank->replica);
    communicator_destroy(rank->group);
}

enum exit_status subcommand_serve(char **args)
{
    static struct rank rank = {.listener.socket = -1};
    struct error err;
    /* When --help or --version is the only argument, it is answered without MPI, which might be unable to start. */
    if (args[0] && !args[1] && options_parse(SUBCOMMAND_SERVE, args, &rank.options, NULL, &err) &&
        options_print_if_asked(SUBCOMMAND_SERVE, &rank.options))
        return EXIT_CLEAN;
    stop_signal_install();
    temp_dirs_use_in_rank();
    rank.world = world_join(&err);
    if (!rank.world)
        return exit_status_report(&err);

    enum exit_status status = EXIT_CLEAN;
    bool ok = read_options(&rank, args, &err);
    if (ok && !rank.options.help && !rank.options.version)
        ok = serve(&rank, &err);
    if (is_head(&rank) && ok)
        options_print_if_asked(SUBCOMMAND_SERVE, &rank.options);
    else if (is_head(&rank))
        status = exit_status_report(&err);
    clean_up(&rank, status);
    if (is_head(&rank) && ok && rank.options.requeue && stop_signal_got_sigusr1())
        slurm_requeue();
    /* The first rank to exit with a failure makes mpirun kill the others, so no rank may exit before the head has
     * logged the error and written the phase. */
    collective_broadcast(rank.world, &status, sizeof status);
    world_leave(rank.world);
    return status;
}
