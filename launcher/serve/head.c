/* A rank as the head: the store, the engine and the HTTP server. */
#include <stdlib.h>

#include "api/http.h"
#include "base/log.h"
#include "base/text.h"
#include "launcher/notices.h"
#include "launcher/serve/rank.h"
#include "launcher/serve/stop_signal.h"

#define MOST_RANKS_SHOWN 16

/* With --port 0, clients of an earlier start still expect the port that was picked then. */
static bool open_port(struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    int kept = 0;
    if (options->port != 0)
        return listener_open(&rank->listener, options->host, options->port, err);
    if (!store_read_port(rank->store, &kept, err))
        return false;
    if (kept != 0 && listener_open(&rank->listener, options->host, kept, err))
        return true;
    if (kept != 0)
        log_warning("%s; picking another, so running clients will not find this server", err->message);
    return listener_open(&rank->listener, options->host, 0, err) &&
           store_write_port(rank->store, rank->listener.port, err);
}

bool head_claim(struct rank *rank, struct error *err)
{
    rank->store = store_open(rank->options.state_directory, err);
    if (rank->store)
        notices_write_phase(rank->options.state_directory, PHASE_STARTING);
    return rank->store && open_port(rank, err);
}

static void report_start(const struct rank *rank, const struct report *reports)
{
    const struct layout *layout = &rank->layout;
    const struct model_config *config = &rank->config;
    int workers = layout_workers(layout);
    log_info("model %s: %s, %d layers, context length %d", rank->options.model, config->family, config->layers,
             config->context_length);
    log_info("%d replica(s) of %d rank(s)", layout->replicas, layout->ranks_per_replica);
    bool shares_cores = false;
    for (int i = 0; i < workers; i++) {
        const struct placement_summary *placement = &rank->placements[layout->first_worker + i];
        shares_cores = shares_cores || placement->shares_cores;
        if (i < MOST_RANKS_SHOWN)
            log_info("rank %d: replica %d on %s, cpus %s, %d thread(s), %s kernels, %s of weights",
                     layout->first_worker + i, i / layout->ranks_per_replica, placement->host, placement->cpus,
                     placement->threads, reports[i].device, text_size((double)reports[i].weight_bytes).text);
    }
    if (workers > MOST_RANKS_SHOWN)
        log_info("and %d more workers", workers - MOST_RANKS_SHOWN);
    if (shares_cores)
        log_warning("a host has more workers than the job has cores there, so they share; if it has more cores, give "
                    "mpirun --bind-to none");
    log_info("ready at %s; to connect: source %s/env", rank->listener.url, rank->options.state_directory);
}

static bool run_engine(struct rank *rank, struct workers *workers, const struct report *reports, struct error *err)
{
    const struct options *options = &rank->options;
    char folder[PATH_MAX];
    bool is_folder = !rank->location.commit[0] && realpath(rank->location.directory, folder);
    struct engine_options setup = {
        .store = rank->store,
        .workers = workers,
        .model = {{options->model}, is_folder ? folder : options->model, rank->config, reports[0].fingerprint},
        .token_budget = options->token_budget,
        .snapshot_interval = options->snapshot_interval,
        .session_timeout = options->session_timeout,
    };
    for (int i = 0; i < options->aliases.count; i++)
        setup.model.names[1 + i] = options->aliases.names[i];

    struct engine *engine = engine_start(&setup, err);
    struct http *http = engine ? http_start(&rank->listener, &(struct service){engine, stop_signal_raise}, err) : NULL;
    stop_signal_widen();
    notices_write_phase(options->state_directory, http ? PHASE_SERVING : PHASE_STARTING);
    bool ok =
        http && notices_write_env(options->state_directory, rank->listener.url, store_admin_key(rank->store), err);
    if (ok) {
        report_start(rank, reports);
        stop_signal_wait();
        log_info("stopping");
    }
    http_stop(http);
    engine_stop(engine);
    return ok;
}

bool head_serve(struct rank *rank, struct error *err)
{
    struct workers *workers = workers_create(rank->world, &rank->layout, err);
    struct report *reports = memory_new((size_t)layout_workers(&rank->layout), sizeof *reports, err);
    if (!workers || !reports)
        world_fail("%s", err->message);
    bool ok = workers_await_reports(workers, &rank->config, reports, err) && run_engine(rank, workers, reports, err);
    workers_dismiss(workers);
    free(reports);
    return ok;
}
