#include "launcher/placement/visible_gpus.h"

#include "base/file.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define DRIVER_GPUS "/proc/driver/nvidia/gpus"

/* Returns whether `name`, an index or a UUID, means this GPU. CUDA and Slurm index the GPUs, here those in
 * `counted`, in the order of their PCI addresses. The driver's files give each GPU's UUID. */
static bool gpu_matches_name(const struct host *host, uint64_t counted, const struct gpu *gpu, const char *name)
{
    if (!text_starts_with(name, "GPU-")) {
        int before = 0;
        for (int i = 0; i < host->gpu_count; i++)
            before += (counted >> i & 1) && strcmp(host->gpus[i].address, gpu->address) < 0;
        char *end;
        return strtol(name, &end, 10) == before && end != name;
    }
    char path[PATH_MAX];
    struct buffer information = {0};
    struct error ignored;
    bool found = file_path(path, &ignored, DRIVER_GPUS "/%s/information", gpu->address) &&
                 file_read(path, &information, &ignored) && strstr((char *)information.data, name);
    buffer_free(&information);
    return found;
}

/* Returns the GPUs in `counted` that a comma-separated list of indexes or UUIDs names. The list may be NULL. */
static uint64_t listed_gpus(const struct host *host, uint64_t counted, const char *list)
{
    uint64_t listed = 0;
    for (size_t length; list && *list; list += length + (list[length] == ',')) {
        char name[64];
        length = strcspn(list, ",");
        text_format(name, sizeof name, "%.*s", (int)length, list);
        for (int i = 0; i < host->gpu_count; i++)
            listed |= (uint64_t)gpu_matches_name(host, counted, &host->gpus[i], name) << i;
    }
    return listed & counted;
}

/* Returns the GPUs that the driver lists, or all if there is no driver. A container sees every GPU on the bus, but
 * the driver lists only the container's own. */
static uint64_t driver_gpus(const struct host *host)
{
    uint64_t in_driver = 0;
    for (int i = 0; i < host->gpu_count; i++) {
        char path[PATH_MAX];
        text_format(path, sizeof path, DRIVER_GPUS "/%s", host->gpus[i].address);
        in_driver |= (uint64_t)(file_exists(path) || !file_exists(DRIVER_GPUS)) << i;
    }
    return in_driver;
}

uint64_t visible_gpus_find(const struct host *host)
{
    uint64_t in_driver = driver_gpus(host);
    if (!getenv("CUDA_VISIBLE_DEVICES"))
        return in_driver;
    /* Where Slurm hides the other GPUs with a cgroup, CUDA's indexes start from 0 in each cgroup, and only Slurm's
     * indexes refer to the whole host. */
    uint64_t visible = listed_gpus(host, in_driver, getenv("CUDA_VISIBLE_DEVICES"));
    uint64_t granted =
        listed_gpus(host, UINT64_MAX, getenv(getenv("SLURM_STEP_GPUS") ? "SLURM_STEP_GPUS" : "SLURM_JOB_GPUS"));
    return __builtin_popcountll(granted) == __builtin_popcountll(visible) ? granted : visible;
}
