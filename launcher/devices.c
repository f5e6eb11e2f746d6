#include "launcher/devices.h"

#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/cuda/cuda.h"

#include <dlfcn.h>
#include <libgen.h>
#include <unistd.h>

#define MODULE "tinkerd-cuda.so"

#define NO_MODULE "this tinkerd was built without CUDA: there is no " MODULE

/* Looks for the CUDA module beside the program, as in a build directory; then relative to the program, as in an
 * installation that may have been moved; and last in the directory that configure was given. */
static bool find_module(char path[PATH_MAX])
{
    char program[PATH_MAX] = "";
    const char *folder = readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? dirname(program) : PKGLIBDIR;
    return (text_format(path, PATH_MAX, "%s/" MODULE, folder) && file_exists(path)) ||
           (text_format(path, PATH_MAX, "%s/../lib/" PACKAGE_NAME "/" MODULE, folder) && file_exists(path)) ||
           (text_copy(path, PATH_MAX, PKGLIBDIR "/" MODULE) && file_exists(path));
}

bool devices_have_module(void)
{
    char path[PATH_MAX];
    return find_module(path);
}

/* Loads the CUDA module. The module is never unloaded, because CUDA leaves threads running. */
static void *open_module(struct error *err)
{
    char path[PATH_MAX];
    if (!find_module(path)) {
        error_set(err, ERROR_USER, NO_MODULE);
        return NULL;
    }
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!module)
        error_set(err, ERROR_USER, "the CUDA module does not load: %s", dlerror());
    else if (!text_equal(dlsym(module, "cuda_module_version"), PACKAGE_VERSION))
        error_set(err, ERROR_USER, "%s belongs to another version of tinkerd", path);
    else
        return module;
    return NULL;
}

/* Asks the driver rather than the CUDA module, so that the count is right even if the module fails to load. */
int devices_count_gpus(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    int (*initialize)(unsigned flags) = driver ? (int (*)(unsigned))dlsym(driver, "cuInit") : NULL;
    int (*get_count)(int *count) = driver ? (int (*)(int *))dlsym(driver, "cuDeviceGetCount") : NULL;
    int count = 0;
    return initialize && get_count && initialize(0) == 0 && get_count(&count) == 0 ? count : 0;
}

/* Decides whether --device auto means GPUs, and says why in `reason`. The call is collective. */
static bool wants_gpus(const struct device_request *request, struct communicator *peers, struct error *reason)
{
    bool has_gpu = request->gpu ? request->gpu[0] != '\0' : request->local_rank < devices_count_gpus();
    if (!collective_minimum(peers, has_gpu))
        return fail(reason, ERROR_USER, "there is not a GPU for each worker");
    if (collective_minimum(peers, !devices_have_module())) {
        if (communicator_rank(peers) == 0)
            log_warning("the workers' GPUs stay idle, because " NO_MODULE);
        return fail(reason, ERROR_USER, NO_MODULE);
    }
    error_set(reason, ERROR_USER, "each worker has a GPU");
    return true;
}

static void abort_job(const char *message)
{
    world_abort("%s; ending the job", message);
}

static bool open_gpu(const struct device_request *request, struct chosen_device *out, struct error *err)
{
    void *module = open_module(err);
    if (!module)
        return false;
    cuda_creator *create = (cuda_creator *)dlsym(module, "cuda_create");
    out->transport = dlsym(module, "nccl_transport");
    out->device = create(&(struct cuda_options){request->gpu ? request->gpu : "", request->local_rank, abort_job}, err);
    return out->device != NULL;
}

/* Returns whether every peer has created its device. If not, destroys this rank's device. */
static bool agree_on_device(struct communicator *peers, struct chosen_device *out, struct error *err)
{
    if (collective_agree(peers, out->device != NULL, err))
        return true;
    if (out->device)
        out->device->destroy(out->device);
    out->device = NULL;
    out->transport = NULL;
    return false;
}

bool devices_choose(const struct device_request *request, struct communicator *peers, struct chosen_device *out,
                    struct error *err)
{
    *out = (struct chosen_device){0};
    bool automatic = text_equal(request->kind, "auto");
    if (automatic ? !wants_gpus(request, peers, &out->reason) : text_equal(request->kind, "cpu")) {
        out->device = cpu_create(&request->cpu, err);
        return agree_on_device(peers, out, err);
    }
    struct error cause;
    (void)open_gpu(request, out, &cause);
    if (agree_on_device(peers, out, &cause))
        return true;
    if (!automatic)
        return fail(err, ERROR_USER, "--device cuda: %s", cause.message);
    return fail(err, ERROR_USER, "there is a GPU, but it cannot be used: %.800s; to do without it, give --device cpu",
                cause.message);
}
