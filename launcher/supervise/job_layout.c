#include "launcher/supervise/job_layout.h"

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

static json_t *describe_replica(const struct rank_placement *placement, int group, int replica)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    json_t *hosts = json_array();
    for (int i = 0; i < layout->ranks_per_replica; i++)
        json_list_add(
            &hosts,
            json_string(
                placement->hosts[placement->ranks[layout->ranks[replica * layout->ranks_per_replica + i]].host].name));
    return json_pack("{si so}", "group", group, "hosts", hosts);
}

void job_layout_write(const struct options *options, const struct rank_placement *placement, struct engine *engine,
                      const struct resize_request *request)
{
    json_t *replicas = json_array(), *stages = json_array();
    for (int group = 0; group < options->group_count; group++)
        json_list_add(&stages, json_integer(placement->groups[group].layout.stages));
    for (enum replica_state state = REPLICA_ACTIVE; state <= REPLICA_PARKED; state++)
        for (int group = 0; group < options->group_count; group++)
            for (int replica = 0; replica < placement->groups[group].layout.replicas; replica++)
                if (state == (engine ? engine_replica_state(engine, group, replica) : REPLICA_ACTIVE))
                    json_list_add(&replicas, describe_replica(placement, group, replica));
    json_t *job =
        json_pack("{ss so so so*}", "head", placement->hosts[0].name, "replicas", replicas, "stages", stages, "wish",
                  request ? json_pack("{si si si}", "group", request->group, "replicas", request->replicas, "ceiling",
                                      request->ceiling)
                          : NULL);
    char path[PATH_MAX], *text = job ? json_dumps(job, JSON_COMPACT) : NULL;
    struct error err = {ERROR_SERVER, "out of memory"};
    if (!text || !file_path(path, &err, "%s/roster", options->state_directory) || !file_write(path, text, 0600, &err))
        log_warning("%s", err.message);
    free(text);
    json_decref(job);
}

static json_t *replicas_of(const struct job_layout *layout)
{
    return json_object_get(layout->job, "replicas");
}

static int number_at(const json_t *object, const char *key)
{
    return (int)json_integer_value(json_object_get(object, key));
}

static int count_in_group(const json_t *replicas, int group)
{
    int count = 0;
    for (size_t i = 0; i < json_array_size(replicas); i++)
        count += number_at(json_array_get(replicas, i), "group") == group;
    return count;
}

void job_layout_load(struct job_layout *layout, const char *state_directory)
{
    char path[PATH_MAX];
    struct error ignored;
    json_t *job = file_path(path, &ignored, "%s/roster", state_directory) ? json_load_file(path, 0, NULL) : NULL;
    if (!job)
        return;
    (void)unlink(path);
    json_decref(layout->job);
    layout->job = job;
    if (!layout->released)
        layout->released = json_array();
}

struct job_layout job_layout_copy(const struct job_layout *layout)
{
    struct job_layout copy = *layout;
    copy.job = json_deep_copy(layout->job);
    copy.released = json_deep_copy(layout->released);
    json_object_del(copy.job, "wish");
    return copy;
}

void job_layout_free(struct job_layout *layout)
{
    json_decref(layout->job);
    json_decref(layout->released);
    *layout = (struct job_layout){0};
}

static bool move_replica(json_t *from, size_t index, json_t *to, struct error *err)
{
    return (json_array_append(to, json_array_get(from, index)) == 0 && json_array_remove(from, index) == 0) ||
           fail(err, ERROR_SERVER, "out of memory");
}

/* Returns the index of the group's last replica in a list, or SIZE_MAX if the group has none there. */
static size_t last_in_group(const json_t *replicas, int group)
{
    size_t index = json_array_size(replicas);
    while (index-- > 0 && number_at(json_array_get(replicas, index), "group") != group)
        continue;
    return index;
}

/* Adds each of the replica's ranks to the count of its host in `hosts`. */
static bool count_ranks(const json_t *replica, struct hostlist *hosts, struct error *err)
{
    const json_t *names = json_object_get(replica, "hosts");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (!hostlist_add(hosts, name ? name : "", 1, err))
            return false;
    }
    return true;
}

/* Adds a replica on the hosts with the fewest ranks, split over hosts in the same way as the group's last replica. */
static bool add_replica(struct job_layout *layout, int group, const struct hostlist *known, struct error *err)
{
    json_t *replicas = replicas_of(layout), *names = json_array();
    struct hostlist loads = {0}, parts = {0};
    bool ok = count_ranks(json_array_get(replicas, last_in_group(replicas, group)), &parts, err);
    for (int i = 0; ok && i < known->count; i++)
        ok = hostlist_add(&loads, known->hosts[i].name, 0, err);
    for (size_t i = 0; ok && i < json_array_size(replicas); i++)
        ok = count_ranks(json_array_get(replicas, i), &loads, err);
    for (int part = 0; ok && loads.hosts && part < parts.count; part++) {
        struct listed_host *emptiest = loads.hosts;
        for (struct listed_host *host = loads.hosts; host < loads.hosts + loads.count; host++)
            emptiest = host->ranks < emptiest->ranks ? host : emptiest;
        emptiest->ranks = INT_MAX;
        for (int i = 0; i < parts.hosts[part].ranks; i++)
            json_list_add(&names, json_string(emptiest->name));
    }
    hostlist_free(&loads);
    hostlist_free(&parts);
    json_t *replica = json_pack("{si so}", "group", group, "hosts", names);
    return (json_array_append_new(replicas, replica) == 0 || fail(err, ERROR_SERVER, "out of memory")) && ok;
}

bool job_layout_apply_resize(struct job_layout *layout, const struct hostlist *known, struct error *err)
{
    json_t *request = json_object_get(layout->job, "wish"), *replicas = replicas_of(layout);
    int group = number_at(request, "group"), wanted = number_at(request, "replicas");
    if (wanted < 1 || group < 0 || group >= MAX_GROUPS)
        return fail(err, ERROR_SERVER, "the head has not said which size it wants");
    layout->ceilings[group] = number_at(request, "ceiling");
    layout->changed = true;
    json_object_del(layout->job, "wish");
    bool ok = true;
    while (ok && count_in_group(replicas, group) > wanted)
        ok = move_replica(replicas, last_in_group(replicas, group), layout->released, err);
    while (ok && count_in_group(replicas, group) < wanted)
        ok = count_in_group(layout->released, group) > 0
                 ? move_replica(layout->released, last_in_group(layout->released, group), replicas, err)
                 : add_replica(layout, group, known, err);
    return ok;
}

static bool any_host_in(const json_t *names, const struct hostlist *hosts)
{
    for (size_t i = 0; i < json_array_size(names); i++)
        if (json_is_string(json_array_get(names, i)) &&
            hostlist_find(hosts, json_string_value(json_array_get(names, i))))
            return true;
    return false;
}

bool job_layout_remove_hosts(struct job_layout *layout, const struct options *options, const struct hostlist *lost,
                             struct error *err)
{
    struct job_layout next = job_layout_copy(layout);
    json_t *replicas = replicas_of(&next);
    bool ok = replicas || fail(err, ERROR_SERVER, "out of memory");
    for (size_t i = json_array_size(replicas); ok && i-- > 0;)
        if (any_host_in(json_object_get(json_array_get(replicas, i), "hosts"), lost))
            ok = move_replica(replicas, i, next.released, err);
    for (int group = 0; ok && group < options->group_count; group++) {
        ok = count_in_group(replicas, group) > 0 ||
             fail(err, ERROR_SERVER, "group %s has no replica on the other hosts", options->groups[group].name);
        if (count_in_group(replicas, group) < count_in_group(replicas_of(layout), group))
            next.ceilings[group] = 0;
    }
    const char *head = json_string_value(json_object_get(next.job, "head"));
    if (ok && head && hostlist_find(lost, head))
        json_object_set(next.job, "head", json_array_get(json_object_get(json_array_get(replicas, 0), "hosts"), 0));
    next.changed = true;
    job_layout_free(ok ? layout : &next);
    if (ok)
        *layout = next;
    return ok;
}

void job_layout_forget_released(struct job_layout *layout)
{
    json_array_clear(layout->released);
    for (int group = 0; group < MAX_GROUPS; group++)
        layout->ceilings[group] = 0;
}

void job_layout_format_stages(const struct job_layout *layout, char *text, size_t size)
{
    const json_t *stages = json_object_get(layout->job, "stages");
    text[0] = '\0';
    for (size_t group = 0; group < json_array_size(stages); group++)
        text_append(text, size, "%s%d", group ? "," : "", (int)json_integer_value(json_array_get(stages, group)));
}

bool job_layout_describe(const struct job_layout *layout, const struct options *options, struct hostlist *hosts,
                         char *sizes, size_t size, struct error *err)
{
    const json_t *replicas = replicas_of(layout);
    const char *head = json_string_value(json_object_get(layout->job, "head"));
    bool ok = hostlist_add(hosts, head ? head : "", 1, err);
    for (size_t i = 0; ok && i < json_array_size(replicas); i++)
        ok = count_ranks(json_array_get(replicas, i), hosts, err);
    sizes[0] = '\0';
    for (int group = 0; group < options->group_count; group++)
        text_append(sizes, size, "%s%d/%d", group ? "," : "", count_in_group(replicas, group), layout->ceilings[group]);
    return ok;
}
