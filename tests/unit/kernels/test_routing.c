#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define ROWS ((size_t)9)
#define EXPERTS ((size_t)19)
#define CHOSEN ((size_t)4)
#define WIDTH ((size_t)21)

struct example {
    struct routing routing;
    double *logits;
    int places;
    size_t rows[ROWS * CHOSEN], experts[ROWS * CHOSEN]; /* of each place */
};

static bool is_chosen(const double *logits, size_t expert)
{
    size_t better = 0;
    for (size_t other = 0; other < EXPERTS; other++)
        better += logits[other] > logits[expert];
    return better < CHOSEN;
}

/* Routes random rows, of which only some choose the experts that are held here. */
static struct example *make_example(struct device *device, bool normalizes)
{
    struct example *e = unit_new(1, sizeof *e);
    e->routing = (struct routing){
        .rows = ROWS,
        .experts = EXPERTS,
        .chosen = CHOSEN,
        .first = 5,
        .count = 8,
        .normalizes = normalizes,
        .scores = random_floats(ROWS * EXPERTS),
        .picks = unit_new(ROWS * CHOSEN, sizeof(int)),
        .places = unit_new(ROWS * CHOSEN, sizeof(int)),
        .starts = unit_new(8 * (ROWS + 1), sizeof(int)),
        .weights = random_floats(ROWS * CHOSEN),
    };
    e->logits = as_doubles(e->routing.scores, ROWS * EXPERTS);
    for (int expert = e->routing.first; expert < e->routing.first + e->routing.count; expert++) {
        for (size_t row = 0; row < ROWS; row++) {
            if (is_chosen(e->logits + row * EXPERTS, expert)) {
                e->rows[e->places] = row;
                e->experts[e->places++] = expert;
            }
        }
    }
    assert_in_range(e->places, ROWS, ROWS * CHOSEN - 1);
    device->route(device, &e->routing);
    return e;
}

static void weigh(const void *context, double *weights)
{
    const struct example *e = context;
    for (int place = 0; place < e->places; place++) {
        const double *logits = e->logits + e->rows[place] * EXPERTS;
        double sum = 0;
        for (size_t expert = 0; expert < EXPERTS; expert++)
            sum += !e->routing.normalizes || is_chosen(logits, expert) ? exp(logits[expert]) : 0;
        weights[place] = exp(logits[e->experts[place]]) / sum;
    }
}

static void check_weights(struct device *device)
{
    for (int normalizes = 0; normalizes < 2; normalizes++) {
        struct example *e = make_example(device, normalizes);
        struct formula formula = {weigh, e, e->places};
        assert_close(e->routing.weights, formula_value(&formula), e->places);

        float *dweights = random_floats(e->places);
        device->route_backward(device, &e->routing, dweights);
        assert_gradient(&formula, dweights, e->logits, e->routing.scores, ROWS * EXPERTS);
    }
}

TEST(the_weights_of_chosen_experts_and_their_gradient_follow_the_formula)
{
    on_every_device(check_weights);
}

static void check_moves(struct device *device)
{
    struct example *e = make_example(device, true);
    float *x = random_floats(ROWS * WIDTH), *grouped = random_floats(e->places * WIDTH),
          *outputs = random_floats(e->places * WIDTH);
    double *expected = as_doubles(x, ROWS * WIDTH);
    device->dispatch(device, &e->routing, x, WIDTH, grouped);
    for (int place = 0; place < e->places; place++) {
        assert_memory_equal(grouped + place * WIDTH, x + e->rows[place] * WIDTH, WIDTH * sizeof *x);
        for (size_t i = 0; i < WIDTH; i++)
            expected[e->rows[place] * WIDTH + i] += outputs[place * WIDTH + i];
    }
    device->combine(device, &e->routing, outputs, WIDTH, x);
    assert_close(x, expected, ROWS * WIDTH);
}

TEST(rows_go_to_their_places_and_what_is_there_comes_back)
{
    on_every_device(check_moves);
}

SUITE(routing, CASE(the_weights_of_chosen_experts_and_their_gradient_follow_the_formula),
      CASE(rows_go_to_their_places_and_what_is_there_comes_back))
