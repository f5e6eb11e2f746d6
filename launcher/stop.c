/* tinkerd stop. */
#include <curl/curl.h>
#include <math.h>

#include "base/log.h"
#include "base/text.h"
#include "engine/store/store.h"
#include "launcher/notices.h"
#include "launcher/subcommands.h"

static size_t discard(char *data, size_t size, size_t count, void *context)
{
    (void)data, (void)context;
    return size * count;
}

static bool ask_to_stop(const struct env_notice *server, struct error *err)
{
    char url[sizeof server->url + 16], key[sizeof server->key + 16];
    text_format(url, sizeof url, "%s/admin/stop", server->url);
    text_format(key, sizeof key, "X-API-Key: %s", server->key);
    CURL *curl = curl_easy_init();
    struct curl_slist *headers = curl_slist_append(NULL, key);
    CURLcode code = CURLE_OUT_OF_MEMORY;
    if (curl && headers) {
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*"); /* the key is for the head's eyes only */
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, "");
        curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, 120L);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, discard);
        code = curl_easy_perform(curl);
    }
    curl_slist_free_all(headers);
    curl_easy_cleanup(curl);
    /* A server that stops promptly may close the connection before its answer is out. */
    return code == CURLE_OK || code == CURLE_GOT_NOTHING ||
           fail(err, ERROR_SERVER, "no server took the request at %s: %s", server->url, curl_easy_strerror(code));
}

enum exit_status subcommand_stop(char **words)
{
    struct options options;
    struct env_notice server;
    struct error err;
    if (!options_parse(SUBCOMMAND_STOP, words, &options, NULL, &err))
        return exit_with(&err);
    if (options_print_if_asked(SUBCOMMAND_STOP, &options))
        return EXIT_CLEAN;
    if (!notices_read_env(options.state_directory, &server, &err)) {
        error_wrap(&err, "no server has been ready in this --state-dir");
        return exit_with(&err);
    }
    if (!ask_to_stop(&server, &err))
        return exit_with(&err);
    (void)store_is_free(options.state_directory, INFINITY);
    if (notices_read_phase(options.state_directory) == PHASE_STOPPED)
        return EXIT_CLEAN;
    log_error("the server ended before it had finished stopping; nothing that it acknowledged is lost");
    return EXIT_FAILED;
}
