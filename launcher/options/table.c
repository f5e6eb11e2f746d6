#include "launcher/options/table.h"

#include "base/memory.h"
#include "base/text.h"
#include "launcher/placement/host.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FOR_SERVER (SUBCOMMAND_SERVE | SUBCOMMAND_LAUNCH)
#define FOR_PLACEMENT (FOR_SERVER | SUBCOMMAND_PLAN)
#define FOR_JOB_SIZE (SUBCOMMAND_LAUNCH | SUBCOMMAND_PLAN)
#define FOR_LISTENER (FOR_SERVER | SUBCOMMAND_GATEWAY)
#define FOR_ALL (~0U)
#define FOR_STATE_DIRECTORY (FOR_ALL & ~(SUBCOMMAND_PLAN | SUBCOMMAND_SELFTEST))
#define FIELD(name) offsetof(struct options, name), sizeof(((struct options *)NULL)->name)

bool option_is_per_group(const struct option_row *row)
{
    return row->offset - offsetof(struct options, defaults) < sizeof(struct group_settings);
}

bool option_parse_count(const char *value, int min, int max, int *out, struct error *err)
{
    char *end;
    long count = strtol(value, &end, 10);
    *out = (int)count;
    return (end != value && !*end && count >= min && count <= max) ||
           fail(err, ERROR_USER, "it must be a whole number from %d to %d", min, max);
}

/* K, M, G and T are powers of 1024, as in Slurm, with or without a "B" or "iB" after them. */
bool option_parse_size(const char *value, size_t *out, struct error *err)
{
    static const char units[] = "kmgt";
    char *end;
    double size = strtod(value, &end);
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, *end | 0x20) : NULL;
    if (unit)
        size *= pow(1024, (double)(unit - units + 1));
    end += unit != NULL;
    if (!(size >= 1 && size < 0x1p50) ||
        (*end && strcasecmp(end, "b") != 0 && strcasecmp(end, "ib") != 0 && strcasecmp(end, "i") != 0))
        return fail(err, ERROR_USER, "it must be a size such as 512M or 64GiB");
    *out = (size_t)size;
    return true;
}

static bool parse_switch(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    bool on = !value[0] || strcasecmp(value, "true") == 0 || strcasecmp(value, "yes") == 0;
    *(bool *)field = on;
    return on || strcasecmp(value, "false") == 0 || strcasecmp(value, "no") == 0 ||
           fail(err, ERROR_USER, "it must be true or false");
}

static bool parse_text(const struct option_row *row, const char *value, void *field, struct error *err)
{
    return (value[0] && text_copy(field, row->size, value)) ||
           fail(err, ERROR_USER, "it must have 1 to %zu characters", row->size - 1);
}

/* Keeps a pointer to the value, so it is only for options that no configuration file can give. */
static bool parse_long_text(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    *(const char **)field = value;
    uint32_t character;
    for (int length = 1; *value && length > 0; value += length)
        length = text_read_utf8(value, &character);
    return !*value || fail(err, ERROR_USER, "it must be UTF-8 text");
}

static bool parse_alias(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    struct aliases *aliases = field;
    if (aliases->count == COUNT_OF(aliases->names))
        return fail(err, ERROR_USER, "it may be given %zu times at most", COUNT_OF(aliases->names));
    return parse_text(&(struct option_row){.size = MODEL_NAME_SIZE}, value, aliases->names[aliases->count++], err);
}

static bool parse_image_path(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    struct image_paths *images = field;
    if (images->count == COUNT_OF(images->paths))
        return fail(err, ERROR_USER, "it may be given %zu times at most", COUNT_OF(images->paths));
    images->paths[images->count++] = value;
    return true;
}

static bool parse_count(const struct option_row *row, const char *value, void *field, struct error *err)
{
    return option_parse_count(value, row->min, row->max, field, err);
}

static bool parse_size(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    return option_parse_size(value, field, err);
}

static bool parse_size_or_zero(const struct option_row *row, const char *value, void *field, struct error *err)
{
    *(size_t *)field = 0;
    return text_equal(value, "0") || parse_size(row, value, field, err) ||
           fail(err, ERROR_USER, "it must be 0, or a size such as 512M or 64GiB");
}

static bool parse_duration(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    char *end;
    double number = strtod(value, &end);
    static const double seconds[] = {1, 60, 3600, 86400, 1};
    static const char units[] = "smhd";
    const char *letter = strlen(end) <= 1 ? strchr(units, *end) : NULL;
    double unit = letter ? seconds[letter - units] : 0;
    *(double *)field = number * unit;
    return (number * unit >= 0.001 && number * unit < 1e9) ||
           fail(err, ERROR_USER, "it must be a time such as 30s, 5m, 2h or 7d");
}

static bool parse_temperature(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    char *end;
    double number = *(double *)field = strtod(value, &end);
    return (end != value && !*end && number >= 0 && isfinite(number)) ||
           fail(err, ERROR_USER, "it must be a number of 0 or more");
}

static bool parse_device(const struct option_row *row, const char *value, void *field, struct error *err)
{
    return (text_equal(value, "auto") || text_equal(value, "cpu") || text_equal(value, "cuda"))
               ? parse_text(row, value, field, err)
               : fail(err, ERROR_USER, "it must be auto, cpu or cuda");
}

static bool parse_strategy(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    enum strategy *strategy = field;
    for (*strategy = 0; *strategy < STRATEGY_COUNT; ++*strategy)
        if (strcasecmp(value, strategy_names[*strategy]) == 0)
            return true;
    return fail(err, ERROR_USER, "it must be pack, spread, strict_pack or strict_spread");
}

static bool parse_log_level(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    enum log_level *level = field;
    for (*level = 0; *level < LOG_LEVELS; ++*level)
        if (strcasecmp(value, log_level_names[*level]) == 0)
            return true;
    return fail(err, ERROR_USER, "it must be debug, info, warning or error");
}

static bool parse_optimizer(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    return optimizer_find(value, field, err);
}

static bool parse_resources(const struct option_row *row, const char *value, void *field, struct error *err)
{
    (void)row;
    return bundle_parse(field, value, err);
}

static bool parse_group_counts(const struct option_row *row, const char *value, void *field, struct error *err)
{
    char list[sizeof(((struct options *)NULL)->sizes)], *rest = list;
    bool ok = parse_text(&(struct option_row){.size = sizeof list}, value, list, err);
    for (int group = 0; ok && rest && group < MAX_GROUPS; group++)
        ok = parse_count(row, strsep(&rest, ","), (int *)field + group, err);
    return ok;
}

/* clang-format off */
const struct option_row option_rows[] = {
    {"-n", "N", FOR_JOB_SIZE, parse_count, FIELD(ranks), NULL,
     "number of MPI ranks: one head and N - 1 workers", 1, MAX_JOB_RANKS},
    {"--all-gpus", NULL, SUBCOMMAND_LAUNCH, parse_switch, FIELD(all_gpus), NULL,
     "instead of -n: a worker for each GPU of the Slurm job, or of this machine"},
    {"--hosts", "LIST", FOR_JOB_SIZE, parse_text, FIELD(hosts), NULL,
     "hosts to use: node[01-04], or with rank counts: cpu1:1,gpu[1-2]:8"},
    {"--topology", "FILE.xml", SUBCOMMAND_PLAN, parse_text, FIELD(topology), NULL,
     "each host's hardware, from lstopo --of xml (default: this machine's)"},
    {"--gpu-memory", "SIZE", SUBCOMMAND_PLAN, parse_size, FIELD(gpu_memory), NULL,
     "plan for GPUs with this much memory, as sold or as nvidia-smi shows it"},
    {"--gpus-per-host", "N", SUBCOMMAND_PLAN, parse_count, FIELD(gpus_per_host), NULL,
     "plan for hosts with N GPUs (default: the topology's, or 8)", 1, MAX_GPUS},
    {"--max-restarts", "N", SUBCOMMAND_LAUNCH, parse_count, FIELD(max_restarts), "10",
     "give up after this many restarts in a row", 0, INT_MAX},
    {"--max-restart-pause", "TIME", SUBCOMMAND_LAUNCH, parse_duration, FIELD(max_restart_pause), "30s",
     "the pause before a restart doubles with each failure, up to this"},
    {"--host-timeout", "TIME", SUBCOMMAND_LAUNCH, parse_duration, FIELD(host_timeout), "30s",
     "wait this long for a lost host, then go on without it"},
    {"--mpirun", "PROGRAM", SUBCOMMAND_LAUNCH, parse_text, FIELD(mpirun), "mpirun",
     "mpirun of the MPI that tinkerd was built with"},
    {"--config", "FILE", FOR_PLACEMENT, parse_text, FIELD(config), NULL,
     "YAML or JSON file with these options, and with groups and hosts"},
    {"--state-dir", "DIR", FOR_STATE_DIRECTORY, parse_text, FIELD(state_directory), "./tinkerd-state",
     "folder for the journal, checkpoints and keys"},
    {"--host", "ADDRESS", FOR_LISTENER, parse_text, FIELD(host), "127.0.0.1", "address to listen on"},
    {"--port", "PORT", FOR_LISTENER, parse_count, FIELD(port), "8000",
     "port to listen on; 0 picks a free one and reuses it on restart", 0, 65535},
    {"--tls-cert", "FILE", FOR_LISTENER, parse_text, FIELD(tls_certificate), NULL,
     "serve HTTPS with this certificate, in PEM format"},
    {"--tls-key", "FILE", FOR_LISTENER, parse_text, FIELD(tls_key), NULL, "private key for --tls-cert, in PEM format"},

    {"--model", "NAME_OR_DIR", FOR_PLACEMENT, parse_text, FIELD(defaults.model), NULL,
     "Hugging Face model to serve, by name or as a folder"},
    {"--revision", "REVISION", FOR_PLACEMENT, parse_text, FIELD(defaults.revision), NULL,
     "branch, tag or commit of the model (default: as last served, or main)"},
    {"--served-name", "NAME", FOR_SERVER, parse_alias, FIELD(defaults.aliases), NULL,
     "another name that clients may use for the model; may be repeated"},
    {"--text-only", NULL, FOR_PLACEMENT, parse_switch, FIELD(defaults.text_only), NULL,
     "do not load the model's vision model, and refuse images"},
    {"--ranks-per-replica", "K", FOR_PLACEMENT, parse_count, FIELD(defaults.ranks_per_replica), NULL,
     "shard each copy of the model over K workers (default: 1)", 1, 1 << 16},
    {"--pipeline-stages", "P", FOR_PLACEMENT, parse_count, FIELD(defaults.pipeline_stages), NULL,
     "cut each replica into P stages of layers (default: one for each of its hosts)", 1, MAX_LAYERS},
    {"--strategy", "NAME", FOR_PLACEMENT, parse_strategy, FIELD(defaults.strategy), "pack",
     "host placement of a replica: pack, spread, strict_pack or strict_spread"},
    {"--device", "auto|cpu|cuda", FOR_PLACEMENT | SUBCOMMAND_SELFTEST, parse_device, FIELD(defaults.device), "auto",
     "device that the workers compute on"},
    {"--threads", "T", FOR_PLACEMENT, parse_count, FIELD(defaults.threads), NULL,
     "threads per worker (default: one for each of its cores)", 1, 4096},
    {"--min-replicas", "N", FOR_SERVER, parse_count, FIELD(defaults.min_replicas), NULL,
     "number of replicas that stay loaded when idle (default: 1)", 0, 1 << 16},
    {"--idle-timeout", "TIME", FOR_SERVER, parse_duration, FIELD(defaults.idle_timeout), NULL,
     "park (unload) a replica that is idle this long (default: never)"},
    {"--release-timeout", "TIME", FOR_SERVER, parse_duration, FIELD(defaults.release_timeout), NULL,
     "with launch, free the hosts of a replica parked this long (default: never)"},

    {"--resources", "JSON", FOR_PLACEMENT, parse_resources, FIELD(resources), NULL,
     "custom resources that every host has, such as {\"h100\": 8}"},
    {"--kernels", "TARGET", FOR_SERVER | SUBCOMMAND_SELFTEST, parse_text, FIELD(kernels), "auto",
     "CPU kernels to use: auto, avx512, avx2 or portable"},
    {"--token-budget", "N", FOR_PLACEMENT, parse_count, FIELD(token_budget), NULL,
     "tokens per micro-batch, for new runs (default: 512; on GPUs: 8192)", 1, 1 << 20},
    {"--lora-rank", "R", FOR_PLACEMENT, parse_count, FIELD(lora_rank), NULL,
     "check that a run of this LoRA rank fits in memory (default: 32)", 1, LORA_MAX_RANK},
    {"--optimizer", "NAME", FOR_PLACEMENT, parse_optimizer, FIELD(optimizer), "adamw",
     "check that a run with this optimizer fits in memory"},
    {"--sequence-length", "N", FOR_PLACEMENT, parse_count, FIELD(sequence_length), NULL,
     "check that a datum of N tokens fits in memory (default: the token budget)", 1, 1 << 24},
    {"--host-memory", "SIZE", FOR_PLACEMENT, parse_size, FIELD(host_memory), NULL,
     "memory that the job may use on each host (default: all)"},
    {"--activation-memory", "SIZE", FOR_SERVER, parse_size, FIELD(activation_memory), NULL,
     "limit on each worker's activations; layers beyond it are recomputed"},
    {"--kv-cache-memory", "SIZE", FOR_SERVER, parse_size, FIELD(kv_cache_memory), NULL,
     "limit on each worker's KV cache for sampling"},
    {"--adapter-memory", "SIZE", FOR_SERVER, parse_size, FIELD(adapter_memory), NULL,
     "limit on each worker's runs and samplers; those beyond it wait on disk"},
    {"--image-cache-memory", "SIZE", FOR_PLACEMENT, parse_size_or_zero, FIELD(defaults.image_cache_memory), NULL,
     "each worker's host memory for encoded images, or 0 (default: up to 1G)"},
    {"--no-graphs", NULL, FOR_SERVER, parse_switch, FIELD(no_graphs), NULL, "on GPUs, decode without CUDA graphs"},
    {"--queue-limit", "SIZE", FOR_SERVER, parse_size, FIELD(queue_limit), "8G",
     "limit on the size of each API key's queued requests"},
    {"--record-limit", "SIZE", FOR_SERVER, parse_size, FIELD(record_limit), "64G",
     "limit on the disk space for what each API key's samplers record for stable_reinforce"},
    {"--record-lifetime", "TIME", FOR_SERVER, parse_duration, FIELD(record_lifetime), "24h",
     "keep such a record for this long after its last use"},
    {"--result-memory", "SIZE", FOR_SERVER, parse_size, FIELD(result_memory), NULL,
     "memory for each API key's results (default: 256M for each replica)"},
    {"--unnamed-samplers", "N", FOR_SERVER, parse_count, FIELD(unnamed_samplers), "32",
     "number of samplers saved without a name that each run keeps", 1, 1 << 20},
    {"--cache-dir", "DIR", FOR_SERVER, parse_text, FIELD(cache_directory), NULL,
     "folder for repacked model weights (default: ~/.cache/tinkerd/weights)"},
    {"--random-weights", NULL, FOR_SERVER, parse_switch, FIELD(random_weights), NULL,
     "use random weights, for benchmarks; no weight file is read"},
    {"--snapshot-interval", "TIME", FOR_SERVER, parse_duration, FIELD(snapshot_interval), "60s",
     "save a run's state each time it has computed this long"},
    {"--session-timeout", "TIME", FOR_SERVER, parse_duration, FIELD(session_timeout), "5m",
     "unload a run, and cancel samples, after this long without a client heartbeat"},
    {"--session-lifetime", "TIME", FOR_SERVER, parse_duration, FIELD(session_lifetime), "7d",
     "end a session after this long without a client heartbeat"},
    {"--watchdog-timeout", "TIME", FOR_SERVER, parse_duration, FIELD(watchdog_timeout), "60s",
     "end the job if a rank does not respond for this long"},
    {"--progress-timeout", "TIME", FOR_SERVER, parse_duration, FIELD(progress_timeout), "10m",
     "end the job if a worker's computation does not advance for this long"},
    {"--requeue", NULL, FOR_SERVER, parse_switch, FIELD(requeue), NULL,
     "after SIGUSR1, put the Slurm job back in the queue"},
    {"--log-level", "LEVEL", FOR_LISTENER, parse_log_level, FIELD(log_level), "info", "lowest level to log: debug, info, warning or error"},
    {"--sizes", "LIST", SUBCOMMAND_SERVE, parse_text, FIELD(sizes)},
    {"--kept-stages", "LIST", SUBCOMMAND_SERVE, parse_group_counts, FIELD(kept_stages), .max = MAX_LAYERS},

    {"--group", "NAME", SUBCOMMAND_SCALE, parse_text, FIELD(group), NULL, "group to scale, if there are several"},
    {"--system", "TEXT", SUBCOMMAND_CHAT, parse_long_text, FIELD(chat.system), NULL,
     "system prompt (default: the chat template's)"},
    {"--temperature", "T", SUBCOMMAND_CHAT, parse_temperature, FIELD(chat.temperature), NULL,
     "sampling temperature; 0 always takes the likeliest token (default: 1)"},
    {"--max-tokens", "N", SUBCOMMAND_CHAT, parse_count, FIELD(chat.max_tokens), NULL,
     "limit on the tokens of each reply (default: what fits in the context)", 1, INT_MAX},
    {"--seed", "N", SUBCOMMAND_CHAT, parse_count, FIELD(chat.seed), NULL,
     "seed of each reply, to make the conversation repeatable", 0, INT_MAX},
    {"--reasoning-effort", "LEVEL", SUBCOMMAND_CHAT, parse_long_text, FIELD(chat.effort), NULL,
     "none turns reasoning off; some models have levels, such as low or high"},
    {"--image", "FILE", SUBCOMMAND_CHAT, parse_image_path, FIELD(chat.images), NULL,
     "a PNG or JPEG file for the first message; may be repeated"},
    {"--one-message", NULL, SUBCOMMAND_CHAT, parse_switch, FIELD(chat.one_message), NULL,
     "send all of standard input as one message"},
    {"--quick", NULL, SUBCOMMAND_SELFTEST, parse_switch, FIELD(quick), NULL,
     "check only the small shapes, and do not measure speed"},
    {"--json", NULL, SUBCOMMAND_PLAN | SUBCOMMAND_STATUS, parse_switch, FIELD(json), NULL,
     "print JSON instead of tables"},
    {"--help", NULL, FOR_ALL, parse_switch, FIELD(help), NULL, "show this text"},
    {"--version", NULL, FOR_ALL, parse_switch, FIELD(version), NULL, "show the version"},
    {0},
};
/* clang-format on */
_Static_assert(COUNT_OF(option_rows) <= MAX_OPTION_ROWS, "raise MAX_OPTION_ROWS");
