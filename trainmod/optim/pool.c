/* Workers that sleep between jobs, so that they never take a core from the runtime's threads.
 * Each thread starts on its own run of tasks, which keeps its reads sequential, and then helps with
 * the others': a worker that wakes late costs nothing but its own share. */

#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

enum { MAX_THREADS = 64 };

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
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, left = PTHREAD_COND_INITIALIZER;
static Job *current;
static int workers, seats;
static atomic_int busy;

static void drain(Job *job, int seat) {
    for (int turn = 0; turn < job->threads; turn++) {
        Run *run = &job->runs[(seat + turn) % job->threads];
        for (size_t i; (i = atomic_fetch_add(&run->next, 1)) < run->end;) job->task(job->context, i);
    }
}

static void *work(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (seats == 0) pthread_cond_wait(&posted, &lock);
        Job *job = current;
        int seat = seats--;
        busy++;
        pthread_mutex_unlock(&lock);
        /* A library may have set flush-to-zero on the caller's thread alone, and a result must not
         * depend on which thread claimed the task. */
        fesetenv(&job->rounding);
        drain(job, seat);
        pthread_mutex_lock(&lock);
        if (--busy == 0) pthread_cond_signal(&left);
    }
    return unused;
}

/* A forked child has none of the threads, and their locks in whatever state they were. */
static void forget_workers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
    pthread_cond_init(&left, NULL);
    current = NULL;
    workers = seats = busy = 0;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static void hire(int wanted) {
    sigset_t all, before;
    sigfillset(&all); /* Ctrl-C must reach a thread that Python knows. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; workers < wanted && !pthread_create(&thread, NULL, work, NULL); workers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int post(Job *job, int helpers) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    fegetenv(&job->rounding);
    pthread_mutex_lock(&lock);
    int idle = current == NULL;
    if (idle) {
        if (workers < helpers) hire(helpers);
        current = job;
        seats = workers < helpers ? workers : helpers;
    }
    pthread_mutex_unlock(&lock);
    if (idle) pthread_cond_broadcast(&posted);
    return idle;
}

void pool_run(pool_task task, void *context, size_t count, int threads) {
    threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    Run runs[MAX_THREADS];
    for (int k = 0; k < threads; k++) {
        atomic_init(&runs[k].next, count * k / threads);
        runs[k].end = count * (k + 1) / threads;
    }
    Job job = {.task = task, .context = context, .threads = threads, .runs = runs};
    int shared = threads > 1 && post(&job, threads - 1);
    drain(&job, 0);
    if (!shared) return;
    /* A worker's last task ends within microseconds, sooner than a sleeper could be woken. */
    for (int turn = 0; turn < 50000 && busy; turn++) {}
    pthread_mutex_lock(&lock);
    seats = 0;
    while (busy) pthread_cond_wait(&left, &lock);
    current = NULL;
    pthread_mutex_unlock(&lock);
}
