/* Runs a rank as the head: opens the store, and starts and stops the engine and the HTTP server. */
#include "api/http.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/store/models.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/placement/report.h"
#include "launcher/placement/sizing.h"
#include "launcher/serve/rank.h"
#include "launcher/serve/revisions.h"
#include "launcher/serve/startup_log.h"
#include "launcher/serve/stop_signal.h"
#include "launcher/status_files.h"
#include "launcher/supervise/job_layout.h"
#include "model/family.h"
#include "model/files/vision_files.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>

/* With --port 0, tries the previous server's port first, because its clients still use that port. */
static bool open_port(struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    int saved_port = 0;
    if (options->port != 0)
        return listener_open(&rank->listener, options->host, options->port, err);
    if (!store_read_port(rank->store, &saved_port, err))
        return false;
    if (saved_port != 0 && listener_open(&rank->listener, options->host, saved_port, err))
        return true;
    if (saved_port != 0)
        log_warning("%s; picking another, so running clients will not find this server", err->message);
    return listener_open(&rank->listener, options->host, 0, err) &&
           store_write_port(rank->store, rank->listener.port, err);
}

bool head_open(struct rank *rank, struct error *err)
{
    rank->store = store_open(rank->options.state_directory, err);
    if (rank->store)
        status_files_write_phase(rank->options.state_directory, PHASE_STARTING);
    const struct buffer *certificate = &rank->listener.certificate;
    char path[PATH_MAX];
    return rank->store && open_port(rank, err) &&
           listener_enable_tls(&rank->listener, rank->options.tls_certificate, rank->options.tls_key, err) &&
           (!certificate->data || (file_path(path, err, "%s/" SERVER_CERTIFICATE, rank->options.state_directory) &&
                                   file_write(path, (char *)certificate->data, 0644, err)));
}

struct head {
    struct rank *rank;
    struct worker_report *reports; /* by rank */
    struct group_options groups[MAX_GROUPS];
    char folders[MAX_GROUPS][PATH_MAX]; /* the absolute path of each model that was given as a folder */
    struct engine *engine;

    /* Only the first request to resize the job counts. */
    atomic_flag has_resize_request;
    struct resize_request resize_request;
};

static json_t *describe_job(void *context)
{
    struct head *head = context;
    return report_make(&head->rank->placement, &head->rank->options, head->engine);
}

static void request_resize(void *context, int group, int replicas, int ceiling)
{
    struct head *head = context;
    if (atomic_flag_test_and_set(&head->has_resize_request))
        return;
    log_info("group %s is to have %d replica(s)", head->groups[group].name, replicas);
    head->resize_request = (struct resize_request){group, replicas, ceiling};
    stop_signal_raise();
}

static bool run_engine(struct head *head, struct error *err)
{
    struct rank *rank = head->rank;
    const struct options *options = &rank->options;
    bool supervised = options->sizes[0];
    struct engine_options setup = {
        .store = rank->store,
        .groups = head->groups,
        .group_count = options->group_count,
        .resize = supervised ? request_resize : NULL,
        .context = head,
        .snapshot_interval = options->snapshot_interval,
        .session_timeout = options->session_timeout,
        .session_lifetime = options->session_lifetime,
        .unnamed_samplers = options->unnamed_samplers,
        .queue_limit = options->queue_limit,
        .record_lifetime = options->record_lifetime,
        .record_limit = options->record_limit,
        .result_memory = options->result_memory,
    };
    status_files_write_phase(options->state_directory, PHASE_OPENING);
    head->engine = engine_start(&setup, err);
    struct http_server *http =
        head->engine
            ? http_start(&rank->listener, &(struct service){head->engine, stop_signal_raise, describe_job, head}, err)
            : NULL;
    stop_signal_catch_termination();
    bool ok = http && status_files_write_env(options->state_directory, SERVER_ENV, rank->listener.url,
                                             store_admin_key(rank->store), err);
    if (ok) {
        status_files_write_phase(options->state_directory, PHASE_SERVING);
        startup_log_write(rank, head->reports);
        stop_signal_wait();
        log_info("stopping");
    }
    rank->resizing = ok && atomic_flag_test_and_set(&head->has_resize_request) && !stop_signal_got_sigusr1();
    http_stop(http);
    if (rank->resizing)
        job_layout_write(options, &rank->placement, head->engine, &head->resize_request);
    engine_stop(head->engine);
    return ok;
}

/* Returns whether an earlier group serves another commit of the same hub model. */
static bool is_name_taken(const struct rank *rank, int index)
{
    for (int i = 0; i < index; i++)
        if (text_equal(rank->options.groups[i].model, rank->options.groups[index].model) &&
            !text_equal(rank->locations[i].commit, rank->locations[index].commit))
            return true;
    return false;
}

/* Fills in the engine's options for a group from its settings, its placement and its workers' reports. */
static void describe_group(struct head *head, int index)
{
    const struct rank *rank = head->rank;
    const struct group_settings *settings = &rank->options.groups[index];
    const struct placed_group *placed = &rank->placement.groups[index];
    bool is_folder =
        !rank->locations[index].commit[0] && realpath(rank->locations[index].directory, head->folders[index]);
    const struct worker_report *first = &head->reports[placed->layout.ranks[0]];
    size_t pool_size = SIZE_MAX;
    for (int i = 0; i < group_layout_workers(&placed->layout); i++)
        pool_size = MIN(pool_size, head->reports[placed->layout.ranks[i]].pool_size);
    struct memory_limits limits = sizing_limits(&rank->options, pool_size, first->on_gpu);
    struct group_options *group = &head->groups[index];
    *group = (struct group_options){
        .name = settings->name,
        .workers = group->workers,
        .model = {{settings->model},
                  is_folder ? head->folders[index] : settings->model,
                  rank->locations[index].directory,
                  family_label(&rank->configs[index]),
                  rank->configs[index],
                  first->fingerprint,
                  first->format_1_fingerprint,
                  first->vision_fingerprint},
        .replica_resources = placed->offer,
        .adapter_memory = limits.adapters,
        .offload_above = limits.offload_above,
        .activations = first->activations,
        .token_budget = options_token_budget(&rank->options, first->on_gpu),
        .first_replica = placed->first_replica,
        .min_replicas = settings->min_replicas < 0 ? 1 : settings->min_replicas,
        .max_replicas = placed->ceiling,
        .idle_timeout = settings->idle_timeout > 0 ? settings->idle_timeout : INFINITY,
        .release_timeout = settings->release_timeout > 0 ? settings->release_timeout : INFINITY,
    };
    const char **aliases = group->model.names + !is_name_taken(rank, index);
    for (int i = 0; i < settings->aliases.count; i++)
        aliases[i] = settings->aliases.names[i];
}

/* The fingerprint leaves out where samples end and how long a sequence may be. */
static bool answer_alike(const struct served_model *a, const struct served_model *b)
{
    return a->fingerprint == b->fingerprint && a->config.context_length == b->config.context_length &&
           memcmp(a->config.end_tokens, b->config.end_tokens, sizeof a->config.end_tokens) == 0 &&
           a->config.end_token_count == b->config.end_token_count;
}

/* Returns a name that both models have, or NULL. */
static const char *shared_name(const struct served_model *a, const struct served_model *b)
{
    for (const char *const *name = a->names; *name; name++)
        for (const char *const *same = b->names; *same; same++)
            if (text_equal(*name, *same))
                return *name;
    return NULL;
}

/* A model name must mean the same model in every group, because a request may go to any of them. */
static bool check_names(const struct group_options *groups, int count, struct error *err)
{
    for (const struct group_options *group = groups; group < groups + count; group++)
        for (const struct group_options *other = groups; other < group; other++)
            if (shared_name(&group->model, &other->model) && !answer_alike(&group->model, &other->model))
                return fail(err, ERROR_USER,
                            "groups %s and %s have different weights under the name %s, or different settings: "
                            "give each its own served_name",
                            other->name, group->name, shared_name(&group->model, &other->model));
    return true;
}

/* For the same reason, a group takes images only if all that share a name with it have the same vision model. Returns
 * whether it has found a group that must not, which may then affect others. */
static bool refuse_unlike_vision(struct head *head, int count)
{
    for (int i = 0; i < count; i++) {
        struct served_model *model = &head->groups[i].model;
        for (const struct group_options *other = head->groups; other < head->groups + count; other++) {
            if (!model->vision_fingerprint || model->vision_fingerprint == other->model.vision_fingerprint ||
                !shared_name(model, &other->model))
                continue;
            char reason[sizeof model->config.vision.refusal];
            text_format(reason, sizeof reason,
                        "the server's groups %s and %s serve it under one name, but not with the same vision model. To "
                        "use images, give both the same files and the same text_only, and restart the server",
                        head->groups[i].name, other->name);
            vision_files_refuse(&model->config, reason);
            vision_files_refuse(&head->rank->configs[i], reason);
            model->vision_fingerprint = 0;
            return true;
        }
    }
    return false;
}

static bool upgrade_fingerprints(struct store *store, const struct group_options *groups, int count, struct error *err)
{
    struct model_record models[MAX_GROUPS] = {0};
    for (int i = 0; i < count; i++) {
        const struct served_model *model = &groups[i].model;
        models[i] =
            (struct model_record){model->names, groups[i].name, model->fingerprint, model->format_1_fingerprint};
    }
    return models_upgrade_fingerprints(store, models, count, err);
}

/* The workers have the last word on a group's stages, because only they know their GPUs' memory. */
static void receive_stages(struct rank *rank, int group)
{
    const struct group_layout *layout = &rank->placement.groups[group].layout;
    int stages;
    message_receive_struct(rank->world, layout->ranks[0], TAG_REPORT, &stages, sizeof stages);
    if (stages != layout->stages)
        log_warning("group %s: %d pipeline stages do not fit on its GPUs, so it has %d",
                    rank->options.groups[group].name, layout->stages, stages);
    pipeline_stages_set(&rank->placement, group, stages, &rank->configs[group]);
}

bool head_serve(struct rank *rank, struct error *err)
{
    static struct head head = {.has_resize_request = ATOMIC_FLAG_INIT};
    int count = rank->options.group_count;
    head.rank = rank;
    head.reports = memory_new((size_t)rank->placement.rank_count, sizeof *head.reports, err);
    for (int i = 0; i < count; i++)
        receive_stages(rank, i);
    if (rank->options.sizes[0])
        job_layout_write(&rank->options, &rank->placement, NULL, NULL);
    bool ok = true;
    for (int i = 0; i < count; i++) {
        struct error later;
        head.groups[i].workers = workers_create(rank->world, &rank->placement.groups[i].layout, err);
        if (!head.groups[i].workers || !head.reports)
            world_abort("%s", err->message);
        ok = workers_await_reports(head.groups[i].workers, &rank->configs[i], head.reports, ok ? err : &later) && ok;
        /* The workers have the last word on the vision model, because only they have read its weights. */
        rank->configs[i].vision = head.reports[rank->placement.groups[i].layout.ranks[0]].config.vision;
        describe_group(&head, i);
    }
    while (ok && refuse_unlike_vision(&head, count))
        continue;
    ok = ok && check_names(head.groups, count, err) && upgrade_fingerprints(rank->store, head.groups, count, err) &&
         revisions_pin(rank, err) && run_engine(&head, err);
    for (int i = 0; i < count; i++)
        workers_stop(head.groups[i].workers);
    free(head.reports);
    return ok;
}
