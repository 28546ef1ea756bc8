/* A pool of workers that spin between the kernels of a forward pass and sleep between passes.
 *
 * Tasks are claimed one at a time and the caller works too, so a worker that is asleep or has
 * lost its core delays nothing that it has not begun.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { SPINS_BEFORE_YIELD = 256, SPINS_BEFORE_SLEEP = 2048 };

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static pthread_once_t fork_hook = PTHREAD_ONCE_INIT;
static int num_workers; /* guarded by one_job */
static atomic_int num_sleeping;

/* The job may be read only with a task claimed; it cannot change until that task is done. */
static struct {
    task_fn task;
    const void *context;
    idx count;
} job;
static _Alignas(64) _Atomic uint64_t ticket; /* threads allowed << 32 | tasks unclaimed */
static _Alignas(64) _Atomic idx num_done;

/* Subnormals are slow, and libraries change how a thread treats them. Every thread that runs a
 * task therefore takes the same mode: round to nearest, flush to zero. */
#if defined(__x86_64__)
static const uint64_t KERNEL_MODE = 0x9fc0;
static uint64_t swap_float_mode(uint64_t mode) {
    const uint64_t before = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return before;
}
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
static const uint64_t KERNEL_MODE = 1 << 24;
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
static void relax(void) { __asm__ volatile("yield"); }
#else
static const uint64_t KERNEL_MODE = 0;
static uint64_t swap_float_mode(uint64_t mode) { return mode; }
static void relax(void) {}
#endif

static void pause_briefly(long spins) {
    if (spins < SPINS_BEFORE_YIELD) relax();
    else sched_yield();
}

static bool has_task(uint64_t seen, int worker) {
    return (uint32_t)seen > 0 && (uint64_t)worker < seen >> 32;
}

static void run_tasks(int worker) {
    for (uint64_t seen = ticket; has_task(seen, worker);)
        if (atomic_compare_exchange_weak(&ticket, &seen, seen - 1)) {
            job.task(job.context, job.count - (uint32_t)seen, worker);
            num_done++;
            seen = ticket;
        }
}

static void *work(void *number) {
    const int worker = (int)(intptr_t)number;
    swap_float_mode(KERNEL_MODE);
    for (long spins = 0;; spins++) {
        if (has_task(ticket, worker)) {
            run_tasks(worker);
            spins = 0;
        } else if (spins < SPINS_BEFORE_SLEEP) {
            pause_briefly(spins);
        } else {
            pthread_mutex_lock(&sleep_lock);
            num_sleeping++;
            if (!has_task(ticket, worker)) pthread_cond_wait(&wake, &sleep_lock);
            num_sleeping--;
            pthread_mutex_unlock(&sleep_lock);
            spins = 0;
        }
    }
    return NULL;
}

static void forget_workers(void) {
    one_job = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    num_workers = 0;
    num_sleeping = 0;
    ticket = 0;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* If the system refuses a thread, those that exist do its share. */
static void start_workers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for Python's threads */
    for (pthread_t thread; num_workers < wanted; num_workers++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(num_workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void parallel_for(int threads, idx count, task_fn task, const void *context) {
    const uint64_t mode = swap_float_mode(KERNEL_MODE);
    pthread_once(&fork_hook, watch_forks);
    if (threads == 1 || count <= 1) {
        for (idx index = 0; index < count; index++) task(context, index, 0);
    } else {
        pthread_mutex_lock(&one_job);
        if (num_workers < threads - 1) start_workers(threads - 1);
        job.task = task, job.context = context, job.count = count;
        num_done = 0;
        ticket = (uint64_t)threads << 32 | (uint32_t)count;
        if (num_sleeping) {
            pthread_mutex_lock(&sleep_lock);
            pthread_cond_broadcast(&wake);
            pthread_mutex_unlock(&sleep_lock);
        }
        run_tasks(0);
        for (long spins = 0; num_done < count; spins++) pause_briefly(spins);
        pthread_mutex_unlock(&one_job);
    }
    swap_float_mode(mode);
}
