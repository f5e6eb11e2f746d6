#include "engine/head/sequences/provenance.h"

#include "base/text.h"
#include "engine/store/sequence_store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* What is known of a sample that a span names. */
struct source {
    enum {
        SOURCE_FORGOTTEN, /* it may have been served, but nothing is left to check a span against */
        SOURCE_NOT_RECORDED,
        SOURCE_EXPIRED,
        SOURCE_RECORDED,
    } state;
    int64_t record; /* its number in the store */
    size_t count;
    const struct digest *digests; /* as in struct sample_digests */
    char id[];
};

struct named_sequence {
    const struct source *source;
    int completion;
};

struct resolver {
    const struct run *run;
    const struct loss *loss;
    struct arena *arena;
    struct table sources;  /* by id, so that each is looked up once */
    struct buffer bytes;   /* what was last read from the store */
    struct buffer records; /* the numbers of the sources' records */
};

/* Sets the source from its session's digests, if they have it. Fails if they show that it was never served. A recorded
 * sample counts as expired until find_record finds its record. */
static bool recall(struct resolver *resolver, struct source *source, struct error *err)
{
    struct engine *engine = resolver->run->engine;
    const struct session_digests *known = &resolver->run->session->digests;
    pthread_mutex_lock(&engine->lock);
    const struct sample_digests *sample = table_get(&known->by_id, source->id);
    bool ok = sample || known->is_incomplete || !text_starts_with(source->id, engine->start_id) ||
              fail(err, ERROR_USER, "no such sequence has been sampled");
    if (sample) {
        source->state = sample->recorded ? SOURCE_EXPIRED : SOURCE_NOT_RECORDED;
        source->count = sample->count;
        source->digests = arena_copy(resolver->arena, sample->digests, sample->count, sizeof *sample->digests, err);
        ok = source->digests != NULL;
    }
    pthread_mutex_unlock(&engine->lock);
    return ok;
}

static bool find_record(struct resolver *resolver, struct source *source, struct error *err)
{
    if (!sequence_store_find(resolver->run->engine->sequence_store, source->id, &source->record, &resolver->bytes, err))
        return !loss_uses_records(resolver->loss); /* another loss loses only a check */
    if (!source->record)
        return true;
    source->state = SOURCE_RECORDED;
    source->count = resolver->bytes.size / sizeof *source->digests;
    source->digests = arena_copy(resolver->arena, resolver->bytes.data, resolver->bytes.size, 1, err);
    return source->digests && buffer_append(&resolver->records, &source->record, sizeof source->record, err);
}

static const struct source *find_source(struct resolver *resolver, const char *id, struct error *err)
{
    struct source *source = table_get(&resolver->sources, id);
    if (source || !(source = arena_new(resolver->arena, 1, sizeof *source + strlen(id) + 1, err)))
        return source;
    memcpy(source->id, id, strlen(id) + 1);
    bool ok = recall(resolver, source, err) &&
              (source->state == SOURCE_NOT_RECORDED || find_record(resolver, source, err)) &&
              table_add(&resolver->sources, source->id, source, err);
    return ok ? source : NULL;
}

/* Splits a sequence's id. Returns false if it does not have the form of one. */
static bool parse_id(const char *id, struct future_id *future, int *completion)
{
    const char *index = strrchr(id, ':');
    size_t digits = index ? strspn(index + 1, "0123456789") : 0;
    if (digits == 0 || digits > 9 || index[1 + digits] || (size_t)(index - id) >= sizeof future->text)
        return false;
    text_format(future->text, sizeof future->text, "%.*s", (int)(index - id), id);
    *completion = (int)strtol(index + 1, NULL, 10);
    return strchr(future->text, ':') != NULL;
}

static bool find_sequence(struct resolver *resolver, const char *id, struct named_sequence *out, struct error *err)
{
    struct future_id future;
    if (!parse_id(id, &future, &out->completion))
        return fail(err, ERROR_USER, "that is not the sequence_id of a sampled sequence");
    const char *sampler = strchr(future.text, ':') + 1, *session = resolver->run->record.session;
    if (!text_starts_with(sampler, session) || sampler[strlen(session)] != ':')
        return fail(err, ERROR_USER,
                    "the sequence belongs to another session: sample and train through the same ServiceClient");
    out->source = find_source(resolver, future.text, err);
    return out->source && (out->source->state == SOURCE_FORGOTTEN || 1 + (size_t)out->completion < out->source->count ||
                           fail(err, ERROR_USER, "no such sequence has been sampled"));
}

/* Returns the digest of the tokens that a span is a range of, or NULL if that is not known. */
static const struct digest *digest_for(const struct span *span, const struct named_sequence *sequence)
{
    const struct source *source = sequence->source;
    return source->state == SOURCE_FORGOTTEN ? NULL : &source->digests[span->is_sampled ? 1 + sequence->completion : 0];
}

/* The span starts at position `first` of `input`, which has no tokens if they are not to be compared. */
static bool check_against(const struct span *span, const struct digest *whole, struct model_input input, int first,
                          struct error *err)
{
    const char *what = span->is_sampled ? "sampled tokens" : "prompt tokens";
    if (span->offset > whole->length - span->length)
        return fail(err, ERROR_USER,
                    "its offset %" PRId64 " and length %" PRId64 " do not fit the sequence's %" PRId64 " %s",
                    span->offset, span->length, whole->length, what);
    return !input.tokens || span->length < whole->length ||
           digest_of(input, first, (int)span->length).hash == whole->hash ||
           fail(err, ERROR_USER, "it covers all of the sequence's %s, but the datum has other tokens%s there", what,
                input.images.count > 0 ? " or images" : "");
}

static bool check_cover(const struct span_list *list, int positions, struct error *err)
{
    int64_t covered = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (list->spans[i].offset < 0 || list->spans[i].length < 0)
            return fail(err, ERROR_USER, "span %zu has a negative offset or length", i);
        if (list->spans[i].length > positions - covered)
            return fail(err, ERROR_USER, "the spans cover more than the datum's %d positions", positions);
        covered += list->spans[i].length;
    }
    return list->count == 0 || covered == positions ||
           fail(err, ERROR_USER, "the spans cover %" PRId64 " of the datum's %d positions", covered, positions);
}

static bool fail_unrecorded(const struct resolver *resolver, const struct source *source, int64_t position,
                            struct error *err)
{
    static const char *const reasons[] = {
        [SOURCE_FORGOTTEN] = "it was sampled without record_stability_info=True, or its record has expired",
        [SOURCE_NOT_RECORDED] = "it was sampled without record_stability_info=True",
        [SOURCE_EXPIRED] =
            "its record has expired, or made room for others (the server's --record-lifetime and --record-limit)",
        [SOURCE_RECORDED] = "its record has just expired",
    };
    return fail(err, ERROR_USER,
                "the advantage at position %" PRId64 " is not zero, so %s needs the sequence's record, but %s",
                position, loss_name(resolver->loss), reasons[source->state]);
}

/* The sampler may have had another base model. */
static bool check_summary(const struct resolver *resolver, const struct cell *summary, struct error *err)
{
    int vocabulary = resolver->run->group->model->config.vocab_size;
    bool fits = vocabulary > SUMMARY_TOKENS;
    for (int i = 0; i < SUMMARY_TOKENS; i++)
        fits = fits && summary[i].token < vocabulary;
    return fits || fail(err, ERROR_USER, "its sampler's vocabulary is larger than this run's (%d)", vocabulary);
}

/* The arrays of a datum whose loss uses records, while they are being filled in. */
struct recorded_datum {
    const struct datum *datum;
    bool *sampled;
    struct cell *next_summary;
};

/* Takes in a sampled span that starts at the datum's target `first`. */
static bool read_summaries(struct resolver *resolver, const struct span *span, const struct named_sequence *sequence,
                           int64_t first, struct recorded_datum *out, struct error *err)
{
    const struct source *source = sequence->source;
    const struct digest *whole = digest_for(span, sequence);
    if (span->offset > 0 || span->length == 0 || (whole && span->length < whole->length))
        return fail(err, ERROR_USER, "%s needs each sampled span of the targets to cover its whole sequence",
                    loss_name(resolver->loss));
    for (int64_t token = 0, part = -1; token < span->length; token++) {
        out->sampled[first + token] = true;
        if (!datum_needs_summary(out->datum, (size_t)(first + token)))
            continue;
        if (source->state != SOURCE_RECORDED)
            return fail_unrecorded(resolver, source, first + token, err);
        if (part != token / RECORD_PART_TOKENS) {
            part = token / RECORD_PART_TOKENS;
            if (!sequence_store_read_part(resolver->run->engine->sequence_store, source->record, sequence->completion,
                                          (int)part, &resolver->bytes, err))
                return false;
        }
        size_t size = SUMMARY_CELLS * sizeof(struct cell), start = (size_t)(token % RECORD_PART_TOKENS) * size;
        if (start + size > resolver->bytes.size)
            return fail_unrecorded(resolver, source, first + token, err);
        memcpy(out->next_summary, resolver->bytes.data + start, size);
        if (!check_summary(resolver, out->next_summary, err))
            return false;
        out->next_summary += SUMMARY_CELLS;
    }
    return true;
}

/* A field of a datum. A prompt's tokens are compared only on the input, because the targets lack its first. */
struct field {
    struct model_input for_prompts, for_sampled; /* the field, without tokens if such spans are not compared */
    struct recorded_datum *recorded;             /* NULL unless the field's sampled spans are to give summaries */
};

static bool check_span(struct resolver *resolver, const struct span *span, int64_t first, const struct field *field,
                       struct error *err)
{
    struct named_sequence sequence;
    if (!find_sequence(resolver, span->sequence, &sequence, err))
        return false;
    const struct digest *whole = digest_for(span, &sequence);
    struct model_input input = span->is_sampled ? field->for_sampled : field->for_prompts;
    return (!whole || check_against(span, whole, input, (int)first, err)) &&
           (!field->recorded || !span->is_sampled ||
            read_summaries(resolver, span, &sequence, first, field->recorded, err));
}

static bool check_spans(struct resolver *resolver, const struct span_list *list, int positions,
                        const struct field *field, struct error *err)
{
    if (!check_cover(list, positions, err))
        return false;
    int64_t first = 0;
    for (size_t i = 0; i < list->count; first += list->spans[i++].length)
        if (!check_span(resolver, &list->spans[i], first, field, err))
            return fail_within(err, "span %zu, of \"%.160s\"", i, list->spans[i].sequence);
    return true;
}

static bool begin_recorded(struct resolver *resolver, const struct datum_spans *spans, struct datum *datum,
                           struct recorded_datum *out, struct error *err)
{
    if (spans->input.count == 0 || spans->targets.count == 0)
        return fail(err, ERROR_USER,
                    "%s needs both model_input_spans and loss_fn_input_spans: see Datum.with_provenance",
                    loss_name(resolver->loss));
    *out = (struct recorded_datum){
        datum, arena_new(resolver->arena, (size_t)datum->length, sizeof *out->sampled, err),
        arena_new(resolver->arena, (size_t)datum->summary_count, SUMMARY_CELLS * sizeof(struct cell), err)};
    datum->sampled = out->sampled;
    datum->summaries = out->next_summary;
    return datum->sampled && datum->summaries;
}

static bool check_recorded(const struct resolver *resolver, const struct datum *datum, struct error *err)
{
    if (!memchr(datum->sampled, true, (size_t)datum->length))
        return fail(err, ERROR_USER, "%s needs at least one sampled span in loss_fn_input_spans",
                    loss_name(resolver->loss));
    for (int target = 0; target < datum->length; target++)
        if (datum_needs_summary(datum, (size_t)target) && !datum->sampled[target])
            return fail(err, ERROR_USER,
                        "the advantage at position %d is not zero, so %s needs that target to lie in a sampled span",
                        target, loss_name(resolver->loss));
    return true;
}

static bool resolve_datum(struct resolver *resolver, const struct datum_spans *spans, struct datum *datum,
                          struct error *err)
{
    bool uses_records = loss_uses_records(resolver->loss);
    struct recorded_datum recorded;
    if (uses_records && !begin_recorded(resolver, spans, datum, &recorded, err))
        return false;
    if (!check_spans(resolver, &spans->input, datum->length, &(struct field){datum_input(datum), datum_input(datum)},
                     err))
        return fail_within(err, "model_input_spans");
    struct field targets = {{NULL}, {datum->width <= 1 ? datum->targets : NULL}, uses_records ? &recorded : NULL};
    if (!check_spans(resolver, &spans->targets, datum->length, &targets, err))
        return fail_within(err, "loss_fn_input_spans");
    return !uses_records || check_recorded(resolver, datum, err);
}

static bool count_summaries(struct train_request *training, struct error *err)
{
    size_t total = 0;
    for (struct datum *datum = training->datums; datum < training->datums + training->datum_count; datum++) {
        for (int target = 0; target < datum->length; target++)
            datum->summary_count += datum->inputs[INPUT_ADVANTAGES][target] != 0;
        total += (size_t)datum->summary_count;
    }
    return total <= MAX_REQUEST_SUMMARIES ||
           fail(err, ERROR_USER,
                "with %s, one request may have %zu targets whose advantage is not zero: send fewer datums in each call",
                loss_name(&training->loss), MAX_REQUEST_SUMMARIES);
}

bool provenance_resolve(const struct run *run, struct request *request, struct arena *arena, struct error *err)
{
    struct train_request *training = &request->training;
    struct resolver resolver = {run, &training->loss, arena};
    bool ok = !loss_uses_records(&training->loss) || count_summaries(training, err);
    for (int i = 0; ok && i < training->datum_count; i++)
        ok = resolve_datum(&resolver, &request->spans[i], &training->datums[i], err) || fail_within(err, "datum %d", i);
    if (ok) /* only now, since a record that has been used may make room for others at once */
        sequence_store_mark_used(run->engine->sequence_store, (const int64_t *)resolver.records.data,
                                 resolver.records.size / sizeof(int64_t));
    table_free(&resolver.sources);
    buffer_free(&resolver.records);
    buffer_free(&resolver.bytes);
    return ok;
}
