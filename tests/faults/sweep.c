// Fails the first call of a scenario, then the second, and so on until none is left: on each side,
// for each kind of call, once and from then on.
//
//   sweep [SCENARIO...]    FAULTS_VERBOSE=1 lists each fault, and goes on after a finding
//
// The runs are made in a child process, so that a crash is reported like any other finding.
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/faults/run.h"
#include "tests/faults/world.h"

enum { HANG_SECONDS = 120, SWEEP_COUNT = 2 * SIDE_COUNT * KIND_COUNT, EXIT_FINDING = 3 };
enum { WORKERS = 8 }; // each mostly waits, for its daemon or for an outage to end

// Shared by the workers.
static struct {
    atomic_int next, scenarios, findings;
    atomic_long outcomes[OUTCOME_COUNT];
} *totals;

// Shared with the child.
static struct progress {
    struct reference reference;
    int sweep;
    long nth;
    long outcomes[OUTCOME_COUNT];
} *progress;

static const struct scenario *scenario;
static bool is_verbose;

static void describe_fault(void) {
    static const char *const kinds[] = {"allocation", "system call", "socket call", "driver call"};
    const struct fault *fault = &control->fault;
    if (!control->failures) printf("%s, with no fault", scenario->name);
    else
        printf("%s, %s %ld of the %s%s (%s at %#lx)", scenario->name, kinds[fault->kind],
               fault->nth, fault->side == CLIENT_SIDE ? "client" : "daemon",
               fault->persists ? " and all after it" : "", control->first_call,
               (unsigned long)control->first_site);
}

void problem(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("FAILED: ");
    describe_fault();
    printf(": ");
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n%s", world_log());
    fflush(stdout);
    _exit(EXIT_FINDING);
}

// Sets up the next fault, or returns false if there is none.
static bool choose_fault(void) {
    for (; progress->sweep < SWEEP_COUNT; progress->sweep++) {
        int sweep = progress->sweep;
        struct fault fault = {(enum fault_side)(sweep / 2 % SIDE_COUNT),
                              (enum fault_kind)(sweep / 2 / SIDE_COUNT), sweep % 2, progress->nth};
        if (fault.kind == FAULT_SOCKET && !(scenario->traits & FAILS_SOCKETS)) continue;
        control->fault = fault;
        control->calls = control->failures = control->outage_end = 0;
        control->kept_file = false;
        for (int error = 0; error < ERROR_COUNT; error++) control->errors[error] = false;
        return true;
    }
    return false;
}

static void advance(void) {
    progress->sweep += !control->failures;
    progress->nth = control->failures ? progress->nth + 1 : 1;
}

static void make_runs(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 1); // of a daemon that detaches itself
    alarm(HANG_SECONDS);
    world_open(scenario->traits & USES_GPU);
    for (bool goes_on = true; goes_on && choose_fault();) {
        bool is_first = !progress->reference.is_recorded;
        alarm(HANG_SECONDS);
        enum outcome outcome = run_scenario(scenario, &progress->reference);
        if (control->failures) progress->outcomes[outcome]++;
        if (control->failures && is_verbose) {
            describe_fault();
            printf(": %s\n", (const char *[]){"absorbed", "retried", "disconnected"}[outcome]);
            fflush(stdout);
        }
        if (!is_first) advance();
        goes_on = !(scenario->traits & STARTS_AFRESH) && !world_is_spoiled();
    }
    world_close();
}

// Returns whether the child has found nothing.
static bool run_child(void) {
    fflush(stdout);
    control->is_armed = false;
    control->failures = 0;
    control->unclean_exits = 0;
    pid_t child = fork();
    if (!child) {
        make_runs();
        exit(EXIT_SUCCESS);
    }
    int status = 0;
    if (waitpid(child, &status, 0) != child) abort();
    if (!status) return true;
    control->is_armed = false;
    pid_t guest = atomic_exchange(&control->guest, 0);
    if (guest && !waitpid(guest, NULL, WNOHANG)) kill(guest, SIGKILL);
    while (wait(NULL) > 0) {}
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FINDING) return false;
    printf("FAILED: ");
    describe_fault();
    printf(": the client %s\n", WTERMSIG(status) == SIGALRM ? "hangs" : "has crashed");
    return false;
}

static void sweep_scenario(void) {
    *progress = (struct progress){.nth = 1};
    int findings = 0;
    while (progress->sweep < SWEEP_COUNT) {
        if (run_child()) continue;
        findings++;
        if (!is_verbose || !progress->reference.is_recorded) break;
        advance();
    }
    long count = 0;
    for (int at = 0; at < OUTCOME_COUNT; at++) {
        count += progress->outcomes[at];
        totals->outcomes[at] += progress->outcomes[at];
    }
    printf("%-32s %6ld faults%s\n", scenario->name, count, findings || !count ? ", FAILED" : "");
    fflush(stdout);
    totals->scenarios++;
    totals->findings += findings + !count;
}

static bool is_chosen(char **names) {
    const char *has_gpu = getenv("FAULTS_HAS_GPU");
    if (strstr(scenario->name, "gpu") && !(has_gpu && *has_gpu)) return false;
    for (char **name = names; *name; name++)
        if (strcmp(*name, scenario->name) == 0) return true;
    return !*names;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place) {
    (void)file, (void)type, (void)place;
    return remove(path);
}

static void *shared(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) abort();
    return memory;
}

static void set_up(char *home) {
    static const char *const inherited[] = {"TENSORD_SOCKET", "CUDA_VISIBLE_DEVICES",
                                            "NOTIFY_SOCKET", "LISTEN_FDS"};
    for (size_t at = 0; at < sizeof inherited / sizeof *inherited; at++) unsetenv(inherited[at]);
    char job[32]; // so that "the user's own daemon" can never be a real one
    snprintf(job, sizeof job, "faults-%d", getpid());
    setenv("SLURM_JOB_ID", job, true);
    int page = memfd_create("control", MFD_CLOEXEC);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), page);
    setenv(CONTROL_VARIABLE, path, true);
    progress = shared(sizeof *progress);
    if (ftruncate(page, sizeof *control) || !mkdtemp(home) || chdir(home) || mkdir("work", 0700) ||
        chdir("work"))
        abort();
    setenv(HOME_VARIABLE, home, true);
    control_open(CLIENT_SIDE);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    is_verbose = getenv("FAULTS_VERBOSE");
}

// Sweeps scenarios until the other workers have taken the rest.
static void work(char **names) {
    char home[] = "/tmp/faults-XXXXXX";
    set_up(home);
    const struct scenario *const lists[] = {daemon_scenarios, replay_scenarios, stream_scenarios,
                                            sharing_scenarios, value_scenarios};
    int number = 0;
    int own = totals->next++;
    for (size_t list = 0; list < sizeof lists / sizeof *lists; list++)
        for (scenario = lists[list]; scenario->name; scenario++) {
            if (!is_chosen(names) || number++ != own) continue;
            sweep_scenario();
            own = totals->next++;
        }
    nftw(home, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    exit(EXIT_SUCCESS);
}

int main(int argc, char **argv) {
    (void)argc;
    totals = shared(sizeof *totals);
    for (int worker = 0; worker < WORKERS; worker++)
        if (!fork()) work(argv + 1);
    for (int status = 0; wait(&status) > 0;) totals->findings += status != 0;
    const atomic_long *outcomes = totals->outcomes;
    long count = outcomes[ABSORBED] + outcomes[RETRIED] + outcomes[DISCONNECTED];
    printf("%d scenarios, %ld faults: %ld absorbed, %ld failed one call, %ld ended one connection; "
           "%d findings\n",
           totals->scenarios, count, outcomes[ABSORBED], outcomes[RETRIED], outcomes[DISCONNECTED],
           totals->findings);
    return totals->findings || !count;
}
