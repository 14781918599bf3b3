/* Workers that sleep between jobs, so that they never take a core from the runtime's threads.
 * Each thread starts on its own run of tasks, which keeps its reads sequential, and then helps with
 * the others': a worker that wakes late costs nothing but its own share. */

#define _GNU_SOURCE

#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

typedef struct {
    _Alignas(64) atomic_size_t next;
    size_t end;
} Run;

typedef struct {
    pool_task task;
    void *context;
    int threads;
    Run *runs;
    fenv_t rounding;
} Job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_ready = PTHREAD_COND_INITIALIZER, job_done = PTHREAD_COND_INITIALIZER;
static Job *current;
static pthread_t handles[MAX_THREADS];
static int workers, open_slots;
static atomic_int busy;

static void run_tasks(Job *job, int slot) {
    for (int turn = 0; turn < job->threads; turn++) {
        Run *run = &job->runs[(slot + turn) % job->threads];
        for (size_t i; (i = atomic_fetch_add(&run->next, 1)) < run->end;) job->task(job->context, i);
    }
}

static void *worker_loop(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (open_slots == 0) pthread_cond_wait(&job_ready, &lock);
        Job *job = current;
        int slot = open_slots--;
        busy++;
        pthread_mutex_unlock(&lock);
        /* A library may have set flush-to-zero on the caller's thread alone, and a result must not
         * depend on which thread claimed the task. */
        fesetenv(&job->rounding);
        run_tasks(job, slot);
        pthread_mutex_lock(&lock);
        if (--busy == 0) pthread_cond_signal(&job_done);
    }
    return unused;
}

/* A forked child has none of the threads, and their locks in whatever state they were. */
static void reset_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&job_ready, NULL);
    pthread_cond_init(&job_done, NULL);
    current = NULL;
    workers = open_slots = busy = 0;
}

static void register_fork_handler(void) { pthread_atfork(NULL, NULL, reset_after_fork); }

static void start_workers(int wanted) {
    sigset_t all, before;
    sigfillset(&all); /* Ctrl-C must reach a thread that Python knows. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; workers < wanted; workers++) {
        if (pthread_create(&handles[workers], NULL, worker_loop, NULL) != 0) break;
        pthread_detach(handles[workers]);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* While a runtime's threads spin, no core is idle, and Linux may wake a worker on the caller's. */
static void keep_workers_off_this_core(int are_new) {
#ifdef __GLIBC__
    static cpu_set_t applied;
    cpu_set_t others;
    int core = sched_getcpu();
    if (core < 0 || sched_getaffinity(0, sizeof others, &others) != 0) return;
    if (CPU_COUNT(&others) == 1) return;
    CPU_CLR(core, &others);
    if (!are_new && CPU_EQUAL(&others, &applied)) return;
    for (int k = 0; k < workers; k++) pthread_setaffinity_np(handles[k], sizeof others, &others);
    applied = others;
#endif
}

static int submit(Job *job, int helpers) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    fegetenv(&job->rounding);
    pthread_mutex_lock(&lock);
    int idle = current == NULL;
    if (idle) {
        int are_new = workers < helpers;
        if (are_new) start_workers(helpers);
        keep_workers_off_this_core(are_new);
        current = job;
        open_slots = workers < helpers ? workers : helpers;
    }
    pthread_mutex_unlock(&lock);
    if (idle) pthread_cond_broadcast(&job_ready);
    return idle;
}

void pool_run(pool_task task, void *context, size_t count, int threads) {
    Run runs[MAX_THREADS];
    for (int k = 0; k < threads; k++) {
        atomic_init(&runs[k].next, count * k / threads);
        runs[k].end = count * (k + 1) / threads;
    }
    Job job = {.task = task, .context = context, .threads = threads, .runs = runs};
    int shared = threads > 1 && submit(&job, threads - 1);
    run_tasks(&job, 0);
    if (!shared) return;
    /* A worker's last task ends within microseconds, sooner than a sleeper could be woken. */
    for (int turn = 0; turn < 50000 && busy; turn++) {}
    pthread_mutex_lock(&lock);
    open_slots = 0;
    while (busy) pthread_cond_wait(&job_done, &lock);
    current = NULL;
    pthread_mutex_unlock(&lock);
}
