#include "model/lora/optimizer_kind.h"

#include "base/text.h"
#include "model/lora/adamw.h"
#include "model/lora/dimuon.h"

#include <math.h>

static const struct optimizer_kind *const kinds[OPTIMIZER_COUNT] = {
    [OPTIMIZER_ADAMW] = &adamw_optimizer,
    [OPTIMIZER_DIMUON] = &dimuon_optimizer,
};

const struct optimizer_kind *optimizer_kind_of(enum optimizer_id optimizer)
{
    return kinds[optimizer];
}

bool optimizer_find(const char *name, enum optimizer_id *out, struct error *err)
{
    char known[128] = "";
    for (enum optimizer_id optimizer = 0; optimizer < OPTIMIZER_COUNT; optimizer++) {
        if (text_equal(name, kinds[optimizer]->name)) {
            *out = optimizer;
            return true;
        }
        text_append(known, sizeof known, "%s%s", optimizer > 0 ? ", " : "", kinds[optimizer]->name);
    }
    return fail(err, ERROR_USER, "the optimizer %.40s is not supported: this server has %s", name, known);
}

int optimizer_setting_count(enum optimizer_id optimizer)
{
    int count = 0;
    while (count < OPTIMIZER_MAX_SETTINGS && kinds[optimizer]->settings[count].name)
        count++;
    return count;
}

struct optimizer_settings optimizer_default_settings(enum optimizer_id optimizer)
{
    struct optimizer_settings settings = {optimizer};
    for (int i = 0; i < optimizer_setting_count(optimizer); i++)
        settings.values[i] = kinds[optimizer]->settings[i].default_value;
    return settings;
}

bool optimizer_check_settings(const struct optimizer_settings *settings, struct error *err)
{
    for (int i = 0; i < optimizer_setting_count(settings->optimizer); i++) {
        const struct optimizer_setting *setting = &kinds[settings->optimizer]->settings[i];
        double value = settings->values[i];
        if (!(value >= setting->minimum && value < setting->limit))
            return fail(err, ERROR_USER, "%s must be %s, not %g", setting->name, setting->range, value);
    }
    return true;
}

float optimizer_clip_scale(double clip_norm, double norm)
{
    return clip_norm > 0 ? (float)fmin(clip_norm / (norm + 1e-6), 1) : 1;
}
