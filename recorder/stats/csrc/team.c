/* Threads that last for one call. No pool is kept, so a fork has none to lose. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "internal.h"

/* On a busy machine a new thread may not run for milliseconds, so the caller waits only for those that have begun.
 * The rest find the work gone, and the last to leave frees this. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t idle;
    void (*task)(void *);
    void *work; /* NULL once the caller has finished its share */
    int busy, members;
} team;

/* The lock is held. */
static void leave(team *crew) {
    bool last = --crew->members == 0;
    pthread_mutex_unlock(&crew->lock);
    if (!last) return;
    pthread_cond_destroy(&crew->idle);
    pthread_mutex_destroy(&crew->lock);
    free(crew);
}

static void *help(void *shared) {
    team *crew = shared;
    pthread_mutex_lock(&crew->lock);
    void *work = crew->work;
    if (work) {
        crew->busy++;
        pthread_mutex_unlock(&crew->lock);
        crew->task(work);
        pthread_mutex_lock(&crew->lock);
        if (--crew->busy == 0) pthread_cond_signal(&crew->idle);
    }
    leave(crew);
    return NULL;
}

/* A new thread inherits the float state, and the mask that leaves signals to the program's own threads. */
static int start_threads(team *crew, int count) {
    sigset_t every, before;
    int started = 0;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before);
    for (pthread_t thread; started < count && pthread_create(&thread, NULL, help, crew) == 0; started++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void stats_run_together(void (*task)(void *), void *work, int threads) {
    team *crew = malloc(sizeof(team));
    if (!crew) {
        task(work);
        return;
    }
    *crew = (team){.task = task, .work = work, .members = threads};
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->idle, NULL);
    int missing = threads - 1 - start_threads(crew, threads - 1);
    task(work);
    pthread_mutex_lock(&crew->lock);
    crew->work = NULL;
    crew->members -= missing;
    while (crew->busy) pthread_cond_wait(&crew->idle, &crew->lock);
    leave(crew);
}
