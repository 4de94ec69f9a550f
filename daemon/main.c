// tensord's command line.
#include <getopt.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/activation.h"
#include "daemon/connection.h"
#include "proto/size.h"
#include "shm/host.h"
#include "shm/spare.h"

enum { MAX_THREADS = 1024, MAX_DEFAULT_THREADS = 64, FIRST_CLIENT_FD = 3, EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: tensord [--socket PATH] [--memory SIZE] [--gpu-memory SIZE] [--threads N]\n"
    "               [--state-dir DIR] [--allow-group GROUP]\n"
    "Owns TensorDicts in shared memory and serves them on a Unix socket, in the foreground.\n"
    "\n"
    "  --socket PATH      where to listen (default: $TENSORD_SOCKET, else the user's own socket)\n"
    "  --memory SIZE      the budget, such as 4GiB (default: half of RAM or of the cgroup's "
    "limit)\n"
    "  --gpu-memory SIZE  the budget on each GPU (default: half of it)\n"
    "  --threads N        workers for large copies (default: the CPUs that it may use)\n"
    "  --state-dir DIR    load host data from there at the start, and save it on SIGTERM and now "
    "and then\n"
    "  --save-seconds N   the time between those saves (default: 600)\n"
    "  --ticket-seconds N how long data that was sent and not received is kept (default: 600)\n"
    "  --allow-group GROUP let the members of this group in too, by its name or number\n"
    "  --version\n"
    "  --help\n";

static tensord_status parse_count(const char *option, const char *text, int most, int *count) {
    char *end = NULL;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > most)
        return FAIL(TENSORD_E_VALUE, "%s takes a number from 1 to %d, not %s", option, most,
                    QUOTED(text));
    *count = (int)number;
    return TENSORD_OK;
}

// libtensord passes --private or --on-demand, with a connected socket as descriptor 3.
static tensord_status parse(int argc, char **argv, struct server_options *options) {
    static const struct option known[] = {{"socket", required_argument, NULL, 's'},
                                          {"memory", required_argument, NULL, 'm'},
                                          {"gpu-memory", required_argument, NULL, 'g'},
                                          {"threads", required_argument, NULL, 't'},
                                          {"ticket-seconds", required_argument, NULL, 'e'},
                                          {"state-dir", required_argument, NULL, 'S'},
                                          {"save-seconds", required_argument, NULL, 'i'},
                                          {"allow-group", required_argument, NULL, 'G'},
                                          {"private", no_argument, NULL, 'p'},
                                          {"on-demand", no_argument, NULL, 'd'},
                                          {"version", no_argument, NULL, 'V'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    opterr = 0;
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        switch (option) {
        case 's': options->socket = optarg; break;
        case 'm': TRY(size_parse(optarg, &options->memory)); break;
        case 'g': TRY(size_parse(optarg, &options->gpu_memory)); break;
        case 't': TRY(parse_count("--threads", optarg, MAX_THREADS, &options->threads)); break;
        case 'e':
            TRY(parse_count("--ticket-seconds", optarg, INT_MAX, &options->ticket_seconds));
            break;
        case 'S': options->state_dir = optarg; break;
        case 'i':
            TRY(parse_count("--save-seconds", optarg, INT_MAX, &options->save_seconds));
            break;
        case 'G': TRY(access_parse_group(optarg, &options->group)); break;
        case 'p': options->lifetime = RUN_WHILE_OWNER_LIVES; break;
        case 'd': options->lifetime = RUN_WHILE_USED; break;
        case 'V': exit(puts("tensord " TENSORD_VERSION) < 0);
        case 'h': exit(fputs(usage, stdout) < 0);
        case ':': return FAIL(TENSORD_E_VALUE, "%s needs a value", QUOTED(argv[optind - 1]));
        default: return FAIL(TENSORD_E_VALUE, "unknown option %s", QUOTED(argv[optind - 1]));
        }
    }
    if (optind < argc) return FAIL(TENSORD_E_VALUE, "unexpected argument %s", QUOTED(argv[optind]));
    if (options->lifetime != RUN_UNTIL_STOPPED) options->first_client = FIRST_CLIENT_FD;
    return TENSORD_OK;
}

// The user's own daemon serves everyone, so it keeps nothing of the rank that happened to start it.
static tensord_status detach(void) {
    pid_t child = fork();
    if (child < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot fork");
    if (child) _exit(EXIT_SUCCESS);
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    unsetenv("CUDA_VISIBLE_DEVICES");
    return chdir("/") ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot change folder") : TENSORD_OK;
}

static void raise_file_limit(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files)) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

static tensord_status choose_socket(struct server_options *options, char path[SOCKET_PATH_BYTES]) {
    if (options->first_client < 0) TRY(activation_take(&options->passed_socket, path));
    if (options->passed_socket >= 0) options->socket = path;
    if (!options->socket) options->socket = getenv("TENSORD_SOCKET");
    if (options->socket && *options->socket) return TENSORD_OK;
    if (options->group != NO_GROUP)
        return FAIL(TENSORD_E_VALUE,
                    "--allow-group needs --socket, since no other user can reach the default one");
    options->socket = path;
    return endpoint_default(path);
}

static tensord_status run(struct server_options options) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); // `ulimit -f` bounds a memfd too
    raise_file_limit();
    spare_raise_fence();
    // A pipe inherited from the starter would stay open for as long as the daemon lives.
    if (options.first_client >= 0) closefrom(FIRST_CLIENT_FD + 1);
    if (options.lifetime == RUN_WHILE_USED) TRY(detach());

    char socket[SOCKET_PATH_BYTES] = "";
    TRY(choose_socket(&options, socket));
    if (!options.memory) options.memory = host_memory("").total / 2;
    if (!options.threads) {
        int cpus = host_cpus("");
        options.threads = cpus < MAX_DEFAULT_THREADS ? cpus : MAX_DEFAULT_THREADS;
    }
    return server_run(&options);
}

int main(int argc, char **argv) {
    struct server_options options = {.passed_socket = -1,
                                     .group = NO_GROUP,
                                     .ticket_seconds = 600,
                                     .save_seconds = 600,
                                     .first_client = -1};
    log_open();
    if (parse(argc, argv, &options)) {
        log_error("%s; see tensord --help", error_message());
        return EXIT_USAGE;
    }
    tensord_status status = run(options);
    if (!status) return EXIT_SUCCESS;
    if (options.first_client >= 0) say_farewell(options.first_client, status);
    else log_error("%s", error_message());
    return EXIT_FAILURE;
}
