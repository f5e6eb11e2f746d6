/* The subcommands that ask a running server. They find it, and the administrator's key, in the state directory. */
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/store/keys.h"
#include "launcher/notices.h"
#include "launcher/options/table.h"
#include "launcher/placement/report.h"
#include "launcher/subcommands.h"

#include <curl/curl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>
#include <time.h>

#define RESIZE_PATIENCE 3600

static size_t collect(char *data, size_t size, size_t count, void *buffer)
{
    struct error ignored;
    return buffer_append(buffer, data, size * count, &ignored) ? size * count : 0;
}

static CURLcode exchange(const struct env_notice *server, const char *certificate, const char *route, const char *body,
                         struct buffer *reply, long *status)
{
    char url[sizeof server->url + 32], key[sizeof server->key + 16];
    text_format(url, sizeof url, "%s/%s", server->url, route);
    text_format(key, sizeof key, "X-API-Key: %s", server->key);
    CURL *curl = curl_easy_init();
    struct curl_slist *headers = curl_slist_append(NULL, key);
    CURLcode code = CURLE_OUT_OF_MEMORY;
    if (curl && headers) {
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*"); /* the key is for the head's eyes only */
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        if (text_starts_with(url, "https")) { /* its own certificate vouches for it, under whichever name */
            curl_easy_setopt(curl, CURLOPT_CAINFO, certificate);
            curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
            curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
        }
        if (body)
            curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, 120L);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, reply);
        code = curl_easy_perform(curl);
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, status);
    }
    curl_slist_free_all(headers);
    curl_easy_cleanup(curl);
    return code;
}

/* GET, or with a body POST, which it takes ownership of. The answer is for json_decref. A server that a POST makes stop
 * may close the connection before its answer is out: that gives an empty one. */
static json_t *ask(const struct options *options, const char *route, json_t *body, struct error *err)
{
    struct env_notice server;
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    json_decref(body);
    if (!notices_read_env(options->state_directory, SERVER_ENV, &server, err)) {
        error_wrap(err, "no server has been ready in this --state-dir");
        free(text);
        return NULL;
    }
    struct buffer reply = {0};
    long status = 0;
    char certificate[PATH_MAX];
    text_format(certificate, sizeof certificate, "%s/" SERVER_CERTIFICATE, options->state_directory);
    CURLcode code = exchange(&server, certificate, route, text, &reply, &status);
    json_t *answer =
        code == CURLE_GOT_NOTHING && text ? json_object() : json_loadb((char *)reply.data, reply.size, 0, NULL);
    const char *detail = json_string_value(json_object_get(answer, "detail"));
    if (detail)
        error_set(err, status == 400 ? ERROR_USER : ERROR_SERVER, "%s", detail);
    else if (!answer)
        error_set(err, ERROR_SERVER, "no server took the request at %s: %s", server.url, curl_easy_strerror(code));
    if (detail)
        json_decref(answer);
    buffer_free(&reply);
    free(text);
    return detail ? NULL : answer;
}

bool subcommand_stop(const struct options *options, struct error *err)
{
    json_t *answer = ask(options, "admin/stop", json_object(), err);
    if (!answer)
        return false;
    json_decref(answer);
    (void)store_lock_is_free(options->state_directory, STORE_SERVER_LOCK, INFINITY);
    return notices_read_phase(options->state_directory) == PHASE_STOPPED ||
           fail(err, ERROR_SERVER,
                "the server ended before it had finished stopping; nothing that it acknowledged is lost");
}

bool subcommand_status(const struct options *options, struct error *err)
{
    json_t *report = ask(options, "status", NULL, err);
    if (report)
        report_print(report, options->json);
    json_decref(report);
    return report != NULL;
}

/* Gives the head's process id, or 0 if no server answers, and how many replicas the group has. */
static json_int_t look(const struct options *options, int *count, struct error *err)
{
    json_t *report =
        notices_read_phase(options->state_directory) == PHASE_SERVING ? ask(options, "status", NULL, err) : NULL;
    const json_t *replicas = json_object_get(report, "replicas");
    *count = 0;
    for (size_t i = 0; i < json_array_size(replicas); i++)
        *count += !options->group[0] ||
                  text_equal(json_string_value(json_object_get(json_array_get(replicas, i), "group")), options->group);
    json_int_t head = json_integer_value(json_object_get(json_array_get(json_object_get(report, "ranks"), 0), "pid"));
    json_decref(report);
    return head;
}

bool subcommand_scale(const struct options *options, struct error *err)
{
    int wanted, count;
    if (!option_parse_count(options->operands[0] ? options->operands[0] : "", 0, 1 << 16, &wanted, err))
        return fail_within(err, "REPLICAS");
    json_int_t old_head = look(options, &count, err);
    json_t *answer =
        ask(options, "admin/scale",
            json_pack("{si ss*}", "replicas", wanted, "group", options->group[0] ? options->group : NULL), err);
    bool restarts = answer && !json_is_false(json_object_get(answer, "restarts"));
    json_decref(answer);
    if (!restarts)
        return answer != NULL;

    log_info("the job is restarting");
    for (double start = clock_now(); clock_now() - start < RESIZE_PATIENCE; clock_sleep(0.1)) {
        json_int_t head = look(options, &count, err);
        if (head && head != old_head)
            return count == MAX(wanted, 1) ||
                   fail(err, ERROR_SERVER, "the job is back with %d replica(s): its log says why", count);
        if (!head && store_lock_is_free(options->state_directory, STORE_LAUNCH_LOCK, 0))
            break;
    }
    return fail(err, ERROR_SERVER, "the job has not come back: see its log");
}

static bool list_keys(const char *directory, struct error *err)
{
    struct buffer entries = {0};
    bool ok = keys_read(directory, &entries, err);
    for (size_t i = 0; ok && i < entries.size / sizeof(struct key_entry); i++) {
        const struct key_entry *entry = (const struct key_entry *)entries.data + i;
        char made[32] = "";
        struct tm parts;
        if (localtime_r(&(time_t){entry->created}, &parts))
            strftime(made, sizeof made, "%F %R", &parts);
        printf("%-24s %s\n", entry->name, made);
    }
    buffer_free(&entries);
    return ok;
}

/* A server that is starting may have read the keys already, and cannot be told yet. */
static bool announce_keys(const struct options *options, struct error *err)
{
    while (!store_lock_is_free(options->state_directory, STORE_SERVER_LOCK, 0)) {
        if (notices_read_phase(options->state_directory) == PHASE_SERVING) {
            json_t *answer = ask(options, "admin/reload_keys", json_object(), err);
            json_decref(answer);
            return answer || fail_within(err, "the change is stored, but takes effect only at the next start");
        }
        if (notices_read_phase(options->state_directory) != PHASE_OPENING)
            break;
        clock_sleep(0.05);
    }
    return true;
}

bool subcommand_key(const struct options *options, struct error *err)
{
    const char *verb = options->operands[0], *name = options->operands[1];
    if (text_equal(verb, "list") && !name)
        return list_keys(options->state_directory, err);
    if (text_equal(verb, "revoke") && name)
        return keys_revoke(options->state_directory, name, err) && announce_keys(options, err);
    if (!text_equal(verb, "add") || !name)
        return fail(err, ERROR_USER, "give one of: key add NAME, key list, key revoke NAME");
    char key[STORE_KEY_SIZE];
    return keys_add(options->state_directory, name, key, err) && puts(key) >= 0 && announce_keys(options, err);
}
