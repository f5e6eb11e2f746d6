#include "model/sample/outputs.h"

#include "base/random.h"
#include "model/pass/unembed.h"

#include <sys/param.h>

/* A row's part of one of its job's tables. */
struct entries {
    int32_t *tokens;
    float *logprobs;
    int count;
};

enum { TOP, TARGETS, ALTERNATIVES, TABLES };

struct output {
    struct sequence *sequence;
    int position;
    int32_t next; /* the token that follows: the prompt's, or the one drawn */
    struct entries tables[TABLES];
};

static struct entries row_of(const struct score_table *table, int row, int width)
{
    size_t start = (size_t)row * (size_t)width;
    return width > 0 ? (struct entries){table->tokens + start, table->logprobs + start, width} : (struct entries){0};
}

static struct output describe(struct sequence *sequence, int position)
{
    const struct job *job = sequence->job;
    const struct sampling *sampling = &job->sampling;
    if (!sequence_is_prompt(sequence))
        return (struct output){
            sequence,
            position,
            0,
            {[TOP] = row_of(&sequence->top, sequence->length - sampling->prompt_length, sampling->sample_top)}};
    return (struct output){
        sequence,
        position,
        sampling->prompt[position + 1],
        {
            [TOP] = row_of(&job->top, position + 1, position + 1 >= sampling->first_scored ? sampling->prompt_top : 0),
            [TARGETS] = row_of(&job->targets, position, sampling->targets.width),
            [ALTERNATIVES] = row_of(&job->alternatives, position, sampling->alternatives),
        }};
}

void outputs_consider(struct outputs *outputs, int row, struct sequence *sequence, int position)
{
    bool is_prompt = sequence_is_prompt(sequence);
    if (is_prompt ? position < sequence->job->first_output : position + 1 < sequence->length)
        return;
    struct output output = describe(sequence, position);
    int chosen = output.tables[TOP].count + output.tables[ALTERNATIVES].count;
    outputs->widest = MAX(outputs->widest, 1 + chosen + output.tables[TARGETS].count);
    outputs->draws = outputs->draws || !is_prompt || chosen > 0;
    outputs->rows[outputs->count] = row;
    outputs->sequences[outputs->count++] = sequence;
}

/* Round 0 draws the samples' next tokens, and each round draws one of the alternatives to a prompt's. */
static void draw_tokens(struct pass *pass, struct output *outputs, int count)
{
    int rounds = 0;
    for (int i = 0; i < count; i++)
        rounds = MAX(rounds, sequence_is_prompt(outputs[i].sequence) ? outputs[i].tables[ALTERNATIVES].count : 1);
    for (int round = 0; round < rounds; round++) {
        struct draw draws[STEP_ROWS] = {0};
        for (int i = 0; i < count; i++) {
            const struct sampling *sampling = &outputs[i].sequence->job->sampling;
            if (round < outputs[i].tables[ALTERNATIVES].count)
                draws[i] = (struct draw){
                    sampling->temperature, 0, 1,
                    random_unit(random_at(~sampling->seed, (uint64_t)round), (uint64_t)outputs[i].position)};
            else if (round == 0 && !sequence_is_prompt(outputs[i].sequence))
                draws[i] = sequence_next_draw(outputs[i].sequence);
        }
        unembed_draw(pass, draws, pass->chunk.tokens);
        for (int i = 0; i < count; i++) {
            if (round < outputs[i].tables[ALTERNATIVES].count)
                outputs[i].tables[ALTERNATIVES].tokens[round] = pass->chunk.tokens[i];
            else if (round == 0 && !sequence_is_prompt(outputs[i].sequence))
                outputs[i].next = pass->chunk.tokens[i];
        }
    }
}

static void rank_tokens(struct pass *pass, const struct output *outputs, int count)
{
    int widest = 0;
    for (int i = 0; i < count; i++)
        widest = MAX(widest, outputs[i].tables[TOP].count);
    if (widest > 0)
        unembed_rank(pass, widest, pass->chunk.tokens);
    for (int i = 0; i < count; i++)
        for (int j = 0; j < outputs[i].tables[TOP].count; j++)
            outputs[i].tables[TOP].tokens[j] = pass->chunk.tokens[i * widest + j];
}

static void score_tokens(struct pass *pass, const struct output *outputs, int count,
                         const struct detokenizer *detokenizer)
{
    struct cell *cell = pass->chunk.asked;
    for (int i = 0; i < count; i++) {
        *cell++ = (struct cell){i, outputs[i].next};
        for (const struct entries *table = outputs[i].tables; table < outputs[i].tables + TABLES; table++)
            for (int j = 0; j < table->count; j++)
                *cell++ = (struct cell){i, table->tokens[j]};
    }
    unembed_score(pass, (int)(cell - pass->chunk.asked), 0);
    const float *value = unembed_fetch(pass, 0, (int)(cell - pass->chunk.asked));
    for (const struct output *output = outputs; output < outputs + count; output++) {
        const struct job *job = output->sequence->job;
        if (!sequence_is_prompt(output->sequence))
            sequence_extend(output->sequence, output->next, *value, &pass->model->config, detokenizer);
        else if (job->prompt_logprobs && output->position + 1 >= job->sampling.first_scored)
            job->prompt_logprobs[output->position + 1] = *value;
        value++;
        for (const struct entries *table = output->tables; table < output->tables + TABLES; table++)
            for (int j = 0; j < table->count; j++, value++)
                table->logprobs[j] = table->tokens[j] >= 0 ? *value : 0;
    }
}

void outputs_compute(const struct outputs *outputs, struct pass *pass, const struct detokenizer *detokenizer)
{
    for (int first = 0, count; first < outputs->count; first += count) {
        struct output chunk[STEP_ROWS];
        count = MIN(outputs->count - first, pass->chunk.capacity);
        for (int i = 0; i < count; i++)
            chunk[i] = describe(outputs->sequences[first + i], pass->batch->positions[outputs->rows[first + i]]);
        unembed_forward(pass, outputs->rows + first, count);
        if (outputs->draws) {
            unembed_gather(pass);
            draw_tokens(pass, chunk, count);
            rank_tokens(pass, chunk, count);
        }
        score_tokens(pass, chunk, count, detokenizer);
    }
}
