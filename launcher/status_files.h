/* The two files of the state directory through which the head speaks to other processes.
 *
 * `env` tells clients where the server is: two lines for a shell to source. `phase` is one word that tells
 * `tinkerd launch` how the job is doing, which mpirun's exit status does not. */
#pragma once

#include "base/error.h"

#define SERVER_CERTIFICATE "tls.crt" /* a copy of --tls-cert */
#define SERVER_ENV "env"
#define GATEWAY_ENV "gateway.env" /* the same, with the gateway's address */

bool status_files_write_env(const char *state_directory, const char *name, const char *url, const char *key,
                            struct error *err);

struct server_env {
    char url[512], key[128];
};

bool status_files_read_env(const char *state_directory, const char *name, struct server_env *out, struct error *err);

enum phase {
    PHASE_UNKNOWN,
    PHASE_STARTING,
    PHASE_OPENING, /* the workers are ready, and the engine is taking up the state directory */
    PHASE_SERVING,
    PHASE_STOPPED, /* gracefully, with every worker's consent */
    PHASE_REFUSED, /* a usage or configuration error, which a restart would only repeat */
    PHASE_FAILED,
    PHASE_RESIZING, /* stopped gracefully, to be started again as the roster says */
};

/* It overwrites the word in place, which works on a full disk too. */
void status_files_write_phase(const char *state_directory, enum phase phase);
enum phase status_files_read_phase(const char *state_directory);
