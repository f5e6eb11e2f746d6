/* The status files: files in the state directory through which the head informs other processes.
 *
 * `env` tells clients where the server is, in two lines for a shell to source. `phase` holds one word that tells
 * `tinkerd launch` what state the job is in, which mpirun's exit status does not show. */
#pragma once

#include "base/error.h"

#define SERVER_CERTIFICATE "tls.crt" /* a copy of --tls-cert */
#define SERVER_ENV "env"
#define GATEWAY_ENV "gateway.env" /* like `env`, but with the gateway's address */

/* Writes the env file called `name`. A failed write counts as success if the file already has the same contents. */
bool status_files_write_env(const char *state_directory, const char *name, const char *url, const char *key,
                            struct error *err);

struct server_env {
    char url[512], key[128];
};

bool status_files_read_env(const char *state_directory, const char *name, struct server_env *out, struct error *err);

/* The order matters: every phase after PHASE_SERVING means that the job has ended. */
enum phase {
    PHASE_UNKNOWN,
    PHASE_STARTING,
    PHASE_OPENING, /* the workers are ready, and the engine is loading the state directory */
    PHASE_SERVING,
    PHASE_STOPPED, /* stopped gracefully, and every worker reported success */
    PHASE_REFUSED, /* a usage or configuration error, which a restart would only repeat */
    PHASE_FAILED,
    PHASE_RESIZING, /* stopped gracefully, to be restarted at the size that the job layout requests */
};

/* Overwrites the word in place, which works even on a full disk. A failure is only logged. */
void status_files_write_phase(const char *state_directory, enum phase phase);

/* Returns PHASE_UNKNOWN if the file is missing or holds no known word. */
enum phase status_files_read_phase(const char *state_directory);
