#include "base/json.h"

#include <time.h>

void json_list_add(json_t **list, json_t *item)
{
    if (json_array_append_new(*list, item) != 0) {
        json_decref(*list);
        *list = NULL;
    }
}

json_t *json_time(int64_t seconds)
{
    char text[32];
    struct tm parts;
    return seconds && gmtime_r(&(time_t){seconds}, &parts) && strftime(text, sizeof text, "%FT%TZ", &parts)
               ? json_string(text)
               : json_null();
}
