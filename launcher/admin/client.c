#include "launcher/admin/client.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/text.h"
#include "launcher/status_files.h"

#include <curl/curl.h>
#include <stdlib.h>

static size_t append_reply(char *data, size_t size, size_t count, void *buffer)
{
    struct error ignored;
    return buffer_append(buffer, data, size * count, &ignored) ? size * count : 0;
}

static CURLcode perform_request(const struct server_env *server, const char *certificate, const char *route,
                                const char *body, struct buffer *reply, long *status)
{
    char url[sizeof server->url + 32], key[sizeof server->key + 16];
    text_format(url, sizeof url, "%s/%s", server->url, route);
    text_format(key, sizeof key, "X-API-Key: %s", server->key);
    CURL *curl = curl_easy_init();
    struct curl_slist *headers = curl_slist_append(NULL, key);
    CURLcode code = CURLE_OUT_OF_MEMORY;
    if (curl && headers) {
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*"); /* no proxy may see the key */
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        if (text_starts_with(url, "https")) { /* trust only the server's certificate, under any host name */
            curl_easy_setopt(curl, CURLOPT_CAINFO, certificate);
            curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
            curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
        }
        if (body)
            curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, 120L);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append_reply);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, reply);
        code = curl_easy_perform(curl);
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, status);
    }
    curl_slist_free_all(headers);
    curl_easy_cleanup(curl);
    return code;
}

json_t *client_request(const struct options *options, const char *route, json_t *body, struct error *err)
{
    struct server_env server;
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    json_decref(body);
    if (!status_files_read_env(options->state_directory, SERVER_ENV, &server, err)) {
        if (file_exists(options->state_directory))
            error_wrap(err, "no server with the state directory %s has been ready yet", options->state_directory);
        else
            error_set(err, ERROR_SERVER, "there is no state directory at %s: give its path with --state-dir",
                      options->state_directory);
        free(text);
        return NULL;
    }
    struct buffer reply = {0};
    long status = 0;
    char certificate[PATH_MAX];
    text_format(certificate, sizeof certificate, "%s/" SERVER_CERTIFICATE, options->state_directory);
    CURLcode code = perform_request(&server, certificate, route, text, &reply, &status);
    json_t *answer =
        code == CURLE_GOT_NOTHING && text ? json_object() : json_loadb((char *)reply.data, reply.size, 0, NULL);
    const char *detail = json_string_value(json_object_get(answer, "detail"));
    if (detail)
        error_set(err, status == 400 ? ERROR_USER : ERROR_SERVER, "%s", detail);
    else if (code == CURLE_COULDNT_CONNECT)
        error_set(err, ERROR_SERVER, "no server answers at %s: it is stopped, still starting, or out of reach",
                  server.url);
    else if (!answer)
        error_set(err, ERROR_SERVER, "no server took the request at %s: %s", server.url, curl_easy_strerror(code));
    if (detail)
        json_decref(answer);
    buffer_free(&reply);
    free(text);
    return detail ? NULL : answer;
}
