#include "launcher/group_model.h"

#include "model/files/config_file.h"
#include "model/files/load_plan.h"
#include "model/files/vision_files.h"

bool group_model_describe(const struct hub *hub, const struct options *options, int group, bool may_be_bare,
                          struct model_location *location, struct model_config *config, struct error *err)
{
    const struct group_settings *settings = &options->groups[group];
    bool random = options->random_weights;
    if (!hub_locate(hub, settings->model, settings->revision, random ? HUB_CONFIG : HUB_DESCRIPTIONS, location, err) ||
        !config_file_read(location->directory, config, err) ||
        (!random && !load_plan_check_index(location->directory, config, err)))
        return false;
    if (!vision_files_expected(config))
        return true;
    if (settings->text_only)
        vision_files_refuse(config, "the server was started with --text-only");
    else if (!hub_fetch_processor(hub, settings->model, location) && !random)
        vision_files_refuse(config, "the settings of its image processor could not be downloaded. To use images, "
                                    "restart the server when it can reach the hub");
    else
        vision_files_predict(location->directory, random, may_be_bare && !location->commit[0], config);
    return true;
}

void group_model_drop_vision(struct model_config *config)
{
    vision_files_refuse(config, "the workers have no memory for its vision model. To use images, restart the server "
                                "with a layout that `tinkerd plan` says will fit");
}
