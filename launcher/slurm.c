#include "launcher/slurm.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/text.h"

#include <hwloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SCONTROL_TIMEOUT 60 /* seconds */
#define VALUE_SIZE 2048

const char *slurm_job(void)
{
    return getenv("SLURM_JOB_ID");
}

/* Runs scontrol and returns its output, which the caller frees. On failure, logs a warning and returns NULL. */
static char *scontrol(const char *first, const char *second, const char *third, const char *fourth)
{
    struct buffer output = {0};
    struct error err;
    if (process_capture((const char *[]){"scontrol", first, second, third, fourth, NULL}, SCONTROL_TIMEOUT, &output,
                        &err))
        return (char *)output.data;
    log_warning("%s", err.message);
    buffer_free(&output);
    return NULL;
}

/* Copies the value of KEY=VALUE in a line to `out`, or "" if the key is absent. `key` includes the "=". */
static char *value_of(const char *line, const char *key, char out[VALUE_SIZE])
{
    const char *found = line;
    while ((found = strstr(found, key)) && found > line && found[-1] != ' ')
        found++;
    found = found ? found + strlen(key) : "";
    text_format(out, VALUE_SIZE, "%.*s", (int)strcspn(found, " "), found);
    return out;
}

static void add_resource(struct host *host, const char *name, int64_t amount)
{
    struct error ignored; /* gpu is built in, and a name that no bundle can hold cannot be requested either */
    (void)bundle_set(&host->custom, name, bundle_get(&host->custom, name) + amount, &ignored);
}

/* Reads the first entry of a GRES list such as "gpu:h100:2(IDX:0,2),fpga(CNT:1)", and returns the rest of the list.
 * `names` gets the entry's name and type, as in "gpu:h100". `count` is negative if the entry has none. */
static const char *read_gres(const char *list, char names[VALUE_SIZE], double *count)
{
    size_t length = strcspn(list, "(,"), whole = list[length] == '(' ? strcspn(list, ")") : length;
    text_format(names, VALUE_SIZE, "%.*s", (int)length, list);
    char *number =
        text_starts_with(list + length, "(CNT:") ? (char *)list + length + strlen("(CNT:") : strrchr(names, ':');
    if (number && *number == ':')
        *number++ = '\0';
    *count = number ? strtod(number, NULL) : -1;
    return list + whole + strspn(list + whole, "),");
}

/* Each name and each type in a GRES list becomes a custom resource. */
static void add_gres(struct host *host, const char *list)
{
    while (*list) {
        char names[VALUE_SIZE], *rest = names;
        double count;
        list = read_gres(list, names, &count);
        struct error ignored;
        int64_t amount = 0;
        for (const char *name; bundle_amount_from_number(count, &amount, &ignored) && (name = strsep(&rest, ":"));)
            add_resource(host, name, amount);
    }
}

static int count_gres_gpus(const char *list)
{
    double gpus = 0, count;
    for (char names[VALUE_SIZE]; *list;) {
        list = read_gres(list, names, &count);
        gpus += (text_equal(names, "gpu") || text_starts_with(names, "gpu:")) && count > 0 ? count : 0;
    }
    return (int)MIN(gpus, MAX_GPUS);
}

/* Keeps only the processors in `list`, whose numbers are hwloc's logical indexes. A cgroup changes those indexes,
 * but then the host is already restricted and is left as it is. */
static void restrict_processors(struct host *host, const char *list)
{
    hwloc_bitmap_t granted = hwloc_bitmap_alloc();
    int kept = 0;
    if (granted && hwloc_bitmap_list_sscanf(granted, list) == 0 &&
        hwloc_bitmap_weight(granted) < host->processor_count && hwloc_bitmap_last(granted) < host->installed_processors)
        for (int i = 0; i < host->processor_count; i++)
            if (hwloc_bitmap_isset(granted, (unsigned)host->processors[i].logical_index))
                host->processors[kept++] = host->processors[i];
    host->processor_count = kept > 0 ? kept : host->processor_count;
    hwloc_bitmap_free(granted);
}

/* Returns scontrol's description of the job, like scontrol(). It gives the allocation in lines such as
 * "Nodes=n[1-2] CPU_IDs=0-7 Mem=4096 GRES=gpu:h100:2(IDX:0-1)". */
static char *describe_job(void)
{
    return scontrol("--details", "show", "job", slurm_job());
}

/* Returns whether a line of that description gives a part of the allocation, and adds that part's nodes to `nodes`. */
static bool read_allocated_nodes(const char *line, struct hostlist *nodes)
{
    char value[VALUE_SIZE];
    struct error ignored;
    return strstr(line, " CPU_IDs=") && hostlist_parse(nodes, value_of(line, "Nodes=", value), &ignored);
}

static void add_allocation(struct host *hosts, int count)
{
    char *output = describe_job(), value[VALUE_SIZE];
    for (char *rest = output, *line; (line = strsep(&rest, "\n"));) {
        struct hostlist nodes = {0};
        bool applies = read_allocated_nodes(line, &nodes);
        for (struct host *host = hosts; applies && host < hosts + count; host++) {
            if (!hostlist_find(&nodes, host->name))
                continue;
            add_gres(host, value_of(line, "GRES=", value));
            restrict_processors(host, value_of(line, "CPU_IDs=", value));
            int64_t memory = strtoll(value_of(line, "Mem=", value), NULL, 10) * (int64_t)MIB;
            host->memory = memory > 0 ? MIN(memory, host->memory) : host->memory;
        }
        hostlist_free(&nodes);
    }
    free(output);
}

/* Every Slurm feature of a node counts as a custom resource with no limit. */
static void add_features(struct host *hosts, int count)
{
    char *output = scontrol("--oneliner", "show", "nodes", NULL), name[VALUE_SIZE], features[VALUE_SIZE];
    for (char *rest = output, *line; (line = strsep(&rest, "\n"));) {
        value_of(line, "NodeName=", name);
        for (struct host *host = hosts; host < hosts + count; host++) {
            char *left = text_equal(host->name, name) ? value_of(line, "ActiveFeatures=", features) : NULL;
            for (const char *feature; (feature = strsep(&left, ","));)
                if (!text_equal(feature, "(null)") && bundle_get(&host->custom, feature) == 0)
                    add_resource(host, feature, AMOUNT_UNLIMITED);
        }
    }
    free(output);
}

void slurm_describe_hosts(struct host *hosts, int count)
{
    if (!slurm_job())
        return;
    add_allocation(hosts, count);
    add_features(hosts, count);
}

/* Without scontrol, as in a container, every node is taken to have as many GPUs as this one. */
bool slurm_list_gpus(struct hostlist *nodes, struct error *err)
{
    const char *names = getenv("SLURM_JOB_NODELIST"), *own_gpus = getenv("SLURM_GPUS_ON_NODE");
    if (!hostlist_parse(nodes, names ? names : "", err))
        return fail_within(err, "SLURM_JOB_NODELIST");
    char *output = describe_job(), value[VALUE_SIZE];
    for (int i = 0; !output && own_gpus && i < nodes->count; i++)
        nodes->hosts[i].ranks = (int)MIN(MAX(strtol(own_gpus, NULL, 10), 0), MAX_GPUS);
    for (char *rest = output, *line; (line = strsep(&rest, "\n"));) {
        struct hostlist part = {0};
        bool applies = read_allocated_nodes(line, &part);
        for (struct listed_host *node = nodes->hosts; applies && node < nodes->hosts + nodes->count; node++)
            if (hostlist_find(&part, node->name))
                node->ranks = count_gres_gpus(value_of(line, "GRES=", value));
        hostlist_free(&part);
    }
    free(output);
    return true;
}

/* mpirun starts its daemons as a step with one task on each node, and the ranks see only that step's GPUs. The step
 * inherits the job's request, so it would get one task's GPUs, or ask fewer nodes for those of the whole job. */
bool slurm_restate_gpus(void)
{
    static const char *const requests[] = {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET",
                                           "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"};
    bool needed = false;
    for (size_t i = 0; slurm_job() && i < COUNT_OF(requests); i++)
        needed = needed || getenv(requests[i]);
    if (!needed)
        return true;
    struct hostlist nodes = {0};
    struct error ignored;
    bool alike = slurm_list_gpus(&nodes, &ignored);
    for (int i = 1; alike && i < nodes.count; i++)
        alike = nodes.hosts[i].ranks == nodes.hosts[0].ranks;
    if (alike && nodes.hosts[0].ranks > 0) {
        char count[16];
        text_format(count, sizeof count, "%d", nodes.hosts[0].ranks);
        setenv("SLURM_GPUS_PER_NODE", count, 1);
        for (size_t i = 0; i < COUNT_OF(requests); i++)
            unsetenv(requests[i]);
        unsetenv("SLURM_TRES_PER_TASK"); /* newer versions repeat --gpus-per-task there */
    }
    hostlist_free(&nodes);
    return alike;
}

void slurm_requeue(void)
{
    if (!slurm_job())
        return;
    log_info("putting job %s back in the queue", slurm_job());
    free(scontrol("requeue", slurm_job(), NULL, NULL));
}

/* Open MPI reads the job's nodes, and how many ranks each may have, from these variables. */
static void update_environment(const struct hostlist *kept, const char *nodes)
{
    static const char *const stale[] = {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK"};
    char count[16], tasks[32];
    int max_ranks = 1;
    for (int i = 0; i < kept->count; i++)
        max_ranks = MAX(max_ranks, kept->hosts[i].ranks);
    text_format(count, sizeof count, "%d", kept->count);
    text_format(tasks, sizeof tasks, "%d(x%d)", max_ranks, kept->count);
    setenv("SLURM_NODELIST", nodes, 1);
    setenv("SLURM_JOB_NODELIST", nodes, 1);
    setenv("SLURM_NNODES", count, 1);
    setenv("SLURM_JOB_NUM_NODES", count, 1);
    setenv("SLURM_TASKS_PER_NODE", tasks, 1);
    setenv("SLURM_JOB_CPUS_PER_NODE", tasks, 1);
    for (size_t i = 0; i < COUNT_OF(stale); i++)
        unsetenv(stale[i]);
}

bool slurm_shrink(const struct hostlist *kept)
{
    const char *nodes = getenv("SLURM_JOB_NUM_NODES");
    if (!slurm_job() || !nodes || strtol(nodes, NULL, 10) <= kept->count)
        return false;
    char job[64], *output = NULL;
    struct buffer list = {0};
    struct error ignored;
    text_format(job, sizeof job, "JobId=%s", slurm_job());
    if (buffer_append(&list, "NodeList=", strlen("NodeList="), &ignored) &&
        hostlist_format(kept, false, &list, &ignored))
        output = scontrol("update", job, (char *)list.data, NULL);
    bool shrunk = output != NULL;
    if (shrunk) {
        log_info("the Slurm job now has only %s", (char *)list.data + strlen("NodeList="));
        update_environment(kept, (char *)list.data + strlen("NodeList="));
    }
    free(output);
    buffer_free(&list);
    return shrunk;
}

void slurm_log_tunnel(const char *host, int port)
{
    const char *login = getenv("SLURM_SUBMIT_HOST"), *user = getenv("SLURM_JOB_USER");
    if (slurm_job())
        log_info("from another machine, without a gateway: ssh -N -L %d:%s:%d %s%s%s, then use "
                 "TINKER_BASE_URL=http://localhost:%d and your API key",
                 port, host, port, user ? user : "", user ? "@" : "", login ? login : "LOGIN_NODE", port);
}
