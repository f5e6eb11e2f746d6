#include <curl/curl.h>
#include <signal.h>
#include <sodium.h>

#include "base/log.h"
#include "base/text.h"
#include "launcher/subcommands.h"

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        enum exit_status (*run)(char **words);
    } subcommands[] = {{"launch", subcommand_launch}, {"stop", subcommand_stop}};

    /* A closed socket, or a limit on file size, is an error for whoever is writing and no reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (sodium_init() < 0 || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        log_error("cannot start libsodium or libcurl");
        return EXIT_FAILED;
    }
    for (size_t i = 0; argc > 1 && i < COUNT_OF(subcommands); i++)
        if (text_equal(argv[1], subcommands[i].name))
            return (int)subcommands[i].run(argv + 2);
    return (int)subcommand_serve(argv + (argc > 0));
}
