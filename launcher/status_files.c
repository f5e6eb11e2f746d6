#include "launcher/status_files.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The words are padded to one length, so that each overwrites the previous word completely. */
static const char phase_words[][10] = {"unknown \n", "starting\n", "opening \n", "serving \n",
                                       "stopped \n", "refused \n", "failed  \n", "resizing\n"};

static bool read_status_file(const char *state_directory, const char *name, char *out, size_t size, struct error *err)
{
    char path[PATH_MAX];
    struct buffer file = {0};
    bool ok = file_path(path, err, "%s/%s", state_directory, name) && file_read(path, &file, err);
    text_copy(out, size, ok ? (char *)file.data : "");
    buffer_free(&file);
    return ok;
}

bool status_files_write_env(const char *state_directory, const char *name, const char *url, const char *key,
                            struct error *err)
{
    char path[PATH_MAX], text[1024], old[sizeof text];
    text_format(text, sizeof text, "export TINKER_BASE_URL=%s\nexport TINKER_API_KEY=%s\n", url, key);
    if (file_path(path, err, "%s/%s", state_directory, name) && file_write(path, text, 0600, err))
        return true;
    struct error ignored; /* a full disk must not stop a server from restarting at the same address */
    return read_status_file(state_directory, name, old, sizeof old, &ignored) && text_equal(old, text);
}

bool status_files_read_env(const char *state_directory, const char *name, struct server_env *out, struct error *err)
{
    char text[1024];
    if (!read_status_file(state_directory, name, text, sizeof text, err))
        return false;
    return sscanf(text, "export TINKER_BASE_URL=%511s export TINKER_API_KEY=%127s", out->url, out->key) == 2 ||
           fail(err, ERROR_USER, "%s/%s is not as tinkerd wrote it", state_directory, name);
}

void status_files_write_phase(const char *state_directory, enum phase phase)
{
    char path[PATH_MAX];
    struct error err;
    int descriptor =
        file_path(path, &err, "%s/phase", state_directory) ? open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (descriptor < 0 || write(descriptor, phase_words[phase], strlen(phase_words[phase])) < 0) {
        error_set_errno(&err, "cannot write %s", path);
        log_warning("%s", err.message);
    }
    if (descriptor >= 0)
        close(descriptor);
}

enum phase status_files_read_phase(const char *state_directory)
{
    char word[sizeof phase_words[0]];
    struct error ignored;
    enum phase phase = read_status_file(state_directory, "phase", word, sizeof word, &ignored)
                           ? COUNT_OF(phase_words) - 1
                           : PHASE_UNKNOWN;
    while (phase > PHASE_UNKNOWN && !text_equal(word, phase_words[phase]))
        phase--;
    return phase;
}
