#include "launcher/options/configuration.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "launcher/options/table.h"
#include "launcher/placement/hostlist.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

struct reader {
    yaml_document_t document;
    struct options *options;
    const bool *given;             /* by index in option_rows: the option was on the command line */
    const yaml_node_t *error_node; /* the node at whose line a failure is reported */
    struct error *err;
};

/* One key and value of a YAML map, with the result of matching the key against the valid names. */
struct map_entry {
    const char *key;
    yaml_node_t *value;
    bool known;       /* the key matched a valid name */
    char nearest[64]; /* the most similar valid name so far, for the error message */
};

/* Reads one entry of a map into `target`. For an unknown key, returns true and leaves entry->known false. */
typedef bool entry_reader(struct reader *reader, struct map_entry *entry, void *target);

static const char *text_of(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static bool is_null(const yaml_node_t *node)
{
    return text_of(node) && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!text_of(node)[0] || text_equal(text_of(node), "~") || strcasecmp(text_of(node), "null") == 0);
}

/* Returns whether the entry's key is `name`, taking - and _ as equal. Updates entry->known and entry->nearest. */
static bool match_key(struct map_entry *entry, const char *name)
{
    char spelled[sizeof entry->nearest], key[sizeof entry->nearest];
    text_copy(spelled, sizeof spelled, name + strspn(name, "-"));
    text_copy(key, sizeof key, entry->key);
    for (char *dash; (dash = strchr(spelled, '-')) || (dash = strchr(key, '-'));)
        *dash = '_';
    if (!entry->nearest[0] || text_distance(key, spelled) < text_distance(key, entry->nearest))
        text_copy(entry->nearest, sizeof entry->nearest, spelled);
    entry->known = entry->known || text_equal(key, spelled);
    return text_equal(key, spelled);
}

static bool read_map(struct reader *reader, const yaml_node_t *map, entry_reader *read, void *target)
{
    reader->error_node = map;
    if (map->type != YAML_MAPPING_NODE)
        return is_null(map) || fail(reader->err, ERROR_USER, "it must be a map of keys and values");
    for (const yaml_node_pair_t *pair = map->data.mapping.pairs.start; pair < map->data.mapping.pairs.top; pair++) {
        reader->error_node = yaml_document_get_node(&reader->document, pair->key);
        struct map_entry entry = {text_of(reader->error_node), yaml_document_get_node(&reader->document, pair->value)};
        if (!entry.key)
            return fail(reader->err, ERROR_USER, "a key must be a word");
        for (const yaml_node_pair_t *earlier = map->data.mapping.pairs.start; earlier < pair; earlier++)
            if (text_equal(text_of(yaml_document_get_node(&reader->document, earlier->key)), entry.key))
                return fail(reader->err, ERROR_USER, "%.60s is given twice", entry.key);
        if (!read(reader, &entry, target))
            return fail_within(reader->err, "%.60s", entry.key);
        if (!entry.known)
            return fail(reader->err, ERROR_USER, "%.60s is not a key here; the nearest is %s", entry.key,
                        entry.nearest);
    }
    return true;
}

static const char *single_value(struct reader *reader, const yaml_node_t *node)
{
    reader->error_node = node;
    if (text_of(node) && !is_null(node))
        return text_of(node);
    error_set(reader->err, ERROR_USER, "it needs a single value");
    return NULL;
}

static bool read_amount(struct reader *reader, const yaml_node_t *node, int64_t *out)
{
    const char *text = single_value(reader, node);
    char *end;
    double number = text ? strtod(text, &end) : 0;
    return text && bundle_amount_from_number(end != text && !*end ? number : NAN, out, reader->err);
}

static bool read_count(struct reader *reader, const yaml_node_t *node, int min, int *out)
{
    const char *text = single_value(reader, node);
    return text && option_parse_count(text, min, 1 << 16, out, reader->err);
}

static bool read_resource_entry(struct reader *reader, struct map_entry *entry, void *bundle)
{
    int64_t amount = 0;
    entry->known = true;
    return bundle_set(bundle, entry->key, 0, reader->err) && read_amount(reader, entry->value, &amount) &&
           bundle_set(bundle, entry->key, amount, reader->err);
}

static bool read_resources(struct reader *reader, const yaml_node_t *node, struct bundle *bundle)
{
    return text_of(node) && !is_null(node) ? bundle_parse(bundle, text_of(node), reader->err)
                                           : read_map(reader, node, read_resource_entry, bundle);
}

static bool read_bundle_entry(struct reader *reader, struct map_entry *entry, void *target)
{
    struct bundle *bundle = target;
    if (match_key(entry, "cpu"))
        return read_amount(reader, entry->value, &bundle->cpu);
    if (match_key(entry, "gpu"))
        return read_amount(reader, entry->value, &bundle->gpu);
    if (match_key(entry, "resources"))
        return read_resources(reader, entry->value, bundle);
    if (!match_key(entry, "memory"))
        return true;
    size_t size = 0;
    bool ok = single_value(reader, entry->value) && option_parse_size(text_of(entry->value), &size, reader->err);
    bundle->memory = (int64_t)size;
    return ok;
}

static bool read_replicas_entry(struct reader *reader, struct map_entry *entry, void *target)
{
    struct group_settings *group = target;
    if (match_key(entry, "min"))
        return read_count(reader, entry->value, 0, &group->min_replicas);
    return !match_key(entry, "max") || read_count(reader, entry->value, 1, &group->max_replicas);
}

static bool read_replicas(struct reader *reader, const yaml_node_t *node, struct group_settings *group)
{
    if (!(text_of(node) ? read_count(reader, node, 1, &group->max_replicas)
                        : read_map(reader, node, read_replicas_entry, group)))
        return false;
    if (text_of(node))
        group->min_replicas = group->max_replicas;
    return group->max_replicas < 0 || group->min_replicas <= group->max_replicas ||
           fail(reader->err, ERROR_USER, "min is above max");
}

static bool read_option(struct reader *reader, const struct option_row *row, const yaml_node_t *node, void *field)
{
    if (text_equal(row->name, "--resources"))
        return read_resources(reader, node, field);
    if (text_equal(row->name, "--served-name"))
        memset(field, 0, row->size);
    if (node->type != YAML_SEQUENCE_NODE || !text_equal(row->name, "--served-name"))
        return single_value(reader, node) && row->parse(row, text_of(node), field, reader->err);
    for (const yaml_node_item_t *item = node->data.sequence.items.start; item < node->data.sequence.items.top; item++) {
        const char *text = single_value(reader, yaml_document_get_node(&reader->document, *item));
        if (!text || !row->parse(row, text, field, reader->err))
            return false;
    }
    return true;
}

/* Returns whether the file may give the option. */
static bool is_setting(const struct option_row *row)
{
    return row->help && row->subcommands & (SUBCOMMAND_SERVE | SUBCOMMAND_LAUNCH | SUBCOMMAND_PLAN) &&
           (row->placeholder ? !text_equal(row->name, "--config") : row->offset > offsetof(struct options, json));
}

static bool read_group_entry(struct reader *reader, struct map_entry *entry, void *target)
{
    struct group_settings *group = target;
    if (match_key(entry, "name"))
        return single_value(reader, entry->value) &&
               ((text_of(entry->value)[0] && text_copy(group->name, sizeof group->name, text_of(entry->value))) ||
                fail(reader->err, ERROR_USER, "it must have 1 to %d characters", GROUP_NAME_SIZE - 1));
    if (match_key(entry, "replicas"))
        return read_replicas(reader, entry->value, group);
    if (match_key(entry, "bundle")) {
        group->has_bundle = true;
        return read_map(reader, entry->value, read_bundle_entry, &group->bundle);
    }
    for (const struct option_row *row = option_rows; row->name; row++)
        if (option_is_per_group(row) && match_key(entry, row->name))
            return read_option(reader, row, entry->value,
                               (char *)group + row->offset - offsetof(struct options, defaults));
    struct map_entry at_top_level = {entry->key}; /* a copy, so that these names are never suggested as the nearest */
    for (const struct option_row *row = option_rows; row->name; row++)
        if (is_setting(row) && match_key(&at_top_level, row->name))
            return fail(reader->err, ERROR_USER, "it applies to the whole server, so move it to the top level");
    return true;
}

static bool read_group(struct reader *reader, const yaml_node_t *node)
{
    struct options *options = reader->options;
    if (options->group_count == MAX_GROUPS)
        return fail(reader->err, ERROR_USER, "there may be %d at most", MAX_GROUPS);
    struct group_settings *group = &options->groups[options->group_count++];
    *group = options->defaults;
    group->aliases.count = 0;
    group->revision[0] = '\0';
    if (!read_map(reader, node, read_group_entry, group))
        return false;
    if (group->aliases.count == 0 && text_equal(group->model, options->defaults.model))
        group->aliases = options->defaults.aliases;
    if (!group->revision[0] && text_equal(group->model, options->defaults.model))
        text_copy(group->revision, sizeof group->revision, options->defaults.revision);
    reader->error_node = node;
    for (const struct group_settings *other = options->groups; other < group; other++)
        if (text_equal(other->name, group->name))
            return fail(reader->err, ERROR_USER, "two are called %s: give each its own name", group->name);
    return true;
}

static bool read_host_entry(struct reader *reader, struct map_entry *entry, void *rule)
{
    return !match_key(entry, "resources") ||
           read_resources(reader, entry->value, &((struct host_rule *)rule)->resources);
}

static bool read_hosts_entry(struct reader *reader, struct map_entry *entry, void *target)
{
    struct options *options = target;
    entry->known = true;
    if (options->host_rule_count == MAX_HOST_RULES)
        return fail(reader->err, ERROR_USER,
                    "there may be %d entries at most; one can name many hosts, as in node[01-16]", MAX_HOST_RULES);
    struct host_rule *rule = &options->host_rules[options->host_rule_count++];
    struct hostlist list = {0};
    bool ok =
        (text_copy(rule->hosts, sizeof rule->hosts, entry->key) || fail(reader->err, ERROR_USER, "it is too long")) &&
        hostlist_parse(&list, entry->key, reader->err);
    hostlist_free(&list);
    return ok && read_map(reader, entry->value, read_host_entry, rule);
}

/* Only notes where `groups` is. The groups are read last, because the other keys give their defaults. */
static bool read_top_level_entry(struct reader *reader, struct map_entry *entry, void *groups)
{
    if (match_key(entry, "groups")) {
        *(yaml_node_t **)groups = entry->value;
        return true;
    }
    if (match_key(entry, "hosts") && !text_of(entry->value))
        return read_map(reader, entry->value, read_hosts_entry, reader->options);
    for (const struct option_row *row = option_rows; row->name; row++) {
        if (!is_setting(row) || !match_key(entry, row->name))
            continue;
        if (!reader->given[row - option_rows])
            return read_option(reader, row, entry->value, (char *)reader->options + row->offset);
        void *discarded = memory_new(1, row->size, reader->err);
        bool ok = discarded && read_option(reader, row, entry->value, discarded);
        free(discarded);
        return ok;
    }
    return true;
}

static bool read_document(struct reader *reader, const yaml_node_t *root)
{
    yaml_node_t *groups = NULL;
    if (!read_map(reader, root, read_top_level_entry, &groups))
        return false;
    if (!groups || is_null(groups))
        return true;
    reader->error_node = groups;
    if (groups->type != YAML_SEQUENCE_NODE)
        return fail(reader->err, ERROR_USER, "groups: it must be a list, with a dash before each group");
    for (const yaml_node_item_t *item = groups->data.sequence.items.start; item < groups->data.sequence.items.top;
         item++)
        if (!read_group(reader, yaml_document_get_node(&reader->document, *item)))
            return fail_within(reader->err, "groups");
    return true;
}

static bool read_next_document(struct reader *reader, yaml_parser_t *parser, bool first)
{
    const char *path = reader->options->config;
    if (!yaml_parser_load(parser, &reader->document))
        return fail(reader->err, ERROR_USER, "%s:%zu: this is not YAML: %s %s", path, parser->problem_mark.line + 1,
                    parser->problem ? parser->problem : "out of memory", parser->context ? parser->context : "");
    const yaml_node_t *root = reader->error_node = yaml_document_get_root_node(&reader->document);
    bool ok = !root ||
              (first ? read_document(reader, root)
                     : is_null(root) || fail(reader->err, ERROR_USER, "the file must hold one document")) ||
              fail_within(reader->err, "%s:%zu", path, reader->error_node->start_mark.line + 1);
    yaml_document_delete(&reader->document);
    return ok;
}

bool configuration_read(struct options *options, const bool *given, struct error *err)
{
    struct reader reader = {.options = options, .given = given, .err = err};
    struct buffer file = {0};
    yaml_parser_t parser;
    bool ok = file_read(options->config, &file, err) &&
              (yaml_parser_initialize(&parser) || fail(err, ERROR_SERVER, "out of memory"));
    if (ok) {
        yaml_parser_set_input_string(&parser, file.data, file.size);
        ok = read_next_document(&reader, &parser, true) && read_next_document(&reader, &parser, false);
        yaml_parser_delete(&parser);
    }
    buffer_free(&file);
    err->kind = ERROR_USER;
    return ok;
}
